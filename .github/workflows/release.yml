# On a tag, builds the archive, the packages and the image for each architecture, and attaches them to a draft release.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  draft:
    runs-on: ubuntu-22.04
    steps:
      - run: gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
  build:
    needs: draft
    strategy:
      matrix:
        # Their C library is older than Debian 12's, so the binary also runs there and in the image.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: packaging/build-release
      - name: Build the image from the same binary
        run: |
          cp target/release/respool respool
          docker build --build-arg BINARY=prebuilt --tag "respool:$GITHUB_REF_NAME" .
          docker save "respool:$GITHUB_REF_NAME" | gzip > "target/dist/respool-image-$(dpkg --print-architecture).tar.gz"
      - name: Attach the files
        run: |
          # respool-sendmail is the same package on both, so only one attaches it.
          if [ "$(dpkg --print-architecture)" != amd64 ]; then
            rm target/dist/respool-sendmail_*
            sed -i /respool-sendmail_/d target/dist/SHA256SUMS-*
          fi
          gh release upload "$GITHUB_REF_NAME" target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
