//! `init`: a first config from a few answers.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::Access;

use super::output::Output;
use super::questions::{ask, ask_password, given_or_ask};
use super::{args, probe, usage};
use crate::config::{Config, Gateway, ListenerTls, Loader, Location, Overrides, PROVIDERS, SYSTEM_FILE, Secret};
use crate::config::{Secrets, Watched};
use crate::mail::{Address, dns_name};

const LOCAL_FILE: &str = "respool.toml";
/// These take mail only from the account's own address.
const OWN_ADDRESS_ONLY: [&str; 2] = ["microsoft365", "gmail"];

/// With neither a gateway nor a provider, mail goes to each domain's MX.
#[derive(Default)]
struct Way {
    gateway: Option<Gateway>,
    provider: Option<&'static str>,
    region: Option<String>,
}

struct Answers {
    way: Way,
    login: Option<(String, Secret)>,
    postmaster: Option<Address>,
    hostname: Option<String>,
}

pub async fn run(named: Option<PathBuf>, args: args::Init) -> anyhow::Result<()> {
    let file = config_file(named);
    let loader = Loader::new(Some(file.clone()), Overrides::default());
    let folder = std::path::absolute(&file)?.with_file_name(".");
    rustix::fs::access(&folder, Access::WRITE_OK)
        .map_err(|error| usage(format!("cannot write {}: {error}", file.display())))?;
    let is_replacing = file.exists();
    if is_replacing {
        confirm_replacing(&file)?;
    }
    let old = Loader { file: Some(file.clone()), ..Loader::default() }.load(Secrets::Skip).ok();
    let answers = ask_all(&args)?;
    let password_file = free_path(&file.with_file_name("password"));
    let text = config_text(&answers, &password_file, old.as_ref())?;
    loader.parse(&text, Secrets::Skip)?;

    let mut output = Output::new();
    if let Some((_, password)) = &answers.login {
        write_private(&password_file, &format!("{}\n", password.reveal()), &file)?;
        output.line(&format!("Wrote the password to {}.", password_file.display()))?;
    }
    if is_replacing {
        let backup = free_path(&file.with_added_extension("old"));
        fs::rename(&file, &backup).with_context(|| format!("cannot move {} aside", file.display()))?;
        output.line(&format!("Kept the old config as {}.", backup.display()))?;
    }
    let created = OpenOptions::new().write(true).create_new(true).mode(0o644).open(&file);
    created
        .and_then(|mut new| new.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", file.display()))?;
    output.line(&format!("Wrote {}.", file.display()))?;
    output.flush()?;

    if !answers.way.is_by_mx() {
        let probed = probe::try_processors(&loader, &args::Probe { processor: None, from: None, to: None }).await;
        let shown = file.display();
        probed.with_context(|| format!("the config is written, but mail would not leave. Mend {shown}, and run `respool probe --config {shown}`"))?;
    }
    next_steps(&file).iter().try_for_each(|line| output.line(line))?;
    Ok(output.flush()?)
}

impl Way {
    fn is_by_mx(&self) -> bool {
        self.gateway.is_none() && self.provider.is_none()
    }
}

/// The system's config if respool is installed and we may write that, and otherwise one in the working folder.
fn config_file(named: Option<PathBuf>) -> PathBuf {
    let system = Path::new(SYSTEM_FILE);
    let may_write_system = system.parent().is_some_and(|folder| rustix::fs::access(folder, Access::WRITE_OK).is_ok());
    match named {
        Some(file) if file != Path::new("/dev/null") => file,
        None if may_write_system => system.into(),
        _ => LOCAL_FILE.into(),
    }
}

fn confirm_replacing(file: &Path) -> anyhow::Result<()> {
    let question =
        format!("{} exists. Replace it, with its rules, routes and processors, and keep a copy? [y/N]", file.display());
    if ask(&question, |answer| Ok(["y", "yes"].contains(&&*answer.to_lowercase())))? {
        return Ok(());
    }
    Err(usage(format!("{} exists, so nothing was written; name another file with --config", file.display())))
}

fn ask_all(args: &args::Init) -> anyhow::Result<Answers> {
    let way = ask_way(args)?;
    let login = ask_login(args, &way)?;
    let question = "Who reads root's mail, and hears of mail that fails? (an address, or nothing)";
    let postmaster = given_or_ask(args.postmaster.as_deref(), question, |text| {
        optional(text, Address::parse(text, ""), "a whole address, such as admins@example.org")
    })?;
    let has_full_name = Loader::default().load_for_addressing()?.local.names.has_full_name();
    let hostname = if has_full_name && args.hostname.is_none() {
        None
    } else {
        let question = "What is this machine's full name? (such as web1.example.org, or nothing)";
        given_or_ask(args.hostname.as_deref(), question, |text| optional(text, dns_name(text), "a host name"))?
    };
    Ok(Answers { way, login, postmaster, hostname })
}

/// For a question that may be left unanswered.
fn optional<T>(text: &str, parsed: Option<T>, form: &str) -> Result<Option<T>, String> {
    if parsed.is_none() && !text.is_empty() { Err(format!("{text:?} is not {form}")) } else { Ok(parsed) }
}

fn ask_way(args: &args::Init) -> anyhow::Result<Way> {
    let mut way = match (&args.gateway, &args.provider) {
        (None, Some(_)) => Way::default(),
        (given, _) => {
            let question = "Where does mail go? (a gateway such as smtp.example.org:587; microsoft365, gmail, \
                            google-relay, ses or sendgrid; or mx for each domain's own server)";
            given_or_ask(given.as_deref(), question, read_way)?
        }
    };
    if let Some(name) = &args.provider {
        let provider = provider_named(name).map_err(usage)?;
        way.provider =
            Some(provider.ok_or_else(|| usage(format!("respool has no preset for {name:?}; give --gateway")))?);
    }
    if args.region.is_some() || (way.provider == Some("ses") && way.gateway.is_none()) {
        let read = |text: &str| dns_name(text).ok_or("give the AWS region, such as --region eu-west-1".into());
        way.region = Some(given_or_ask(args.region.as_deref(), "Which AWS region? (such as eu-west-1)", read)?);
    }
    Ok(way)
}

fn read_way(text: &str) -> Result<Way, String> {
    if text.is_empty() {
        return Err("say where mail goes, with --gateway or --provider; `respool serve --capture` needs neither".into());
    }
    if text.eq_ignore_ascii_case("mx") {
        return Ok(Way::default());
    }
    match provider_named(text)? {
        Some(provider) => Ok(Way { provider: Some(provider), ..Way::default() }),
        None => Ok(Way { gateway: Some(text.parse()?), ..Way::default() }),
    }
}

fn provider_named(text: &str) -> Result<Option<&'static str>, String> {
    match PROVIDERS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        Some((name, preset)) if preset.api_url.is_some() => {
            Err(format!("{name} needs OAuth2, which init does not set up; follow docs/microsoft365.md"))
        }
        found => Ok(found.map(|(name, _)| name)),
    }
}

fn ask_login(args: &args::Init, way: &Way) -> anyhow::Result<Option<(String, Secret)>> {
    if way.is_by_mx() && args.username.is_none() && args.password_file.is_none() {
        return Ok(None);
    }
    let preset = PROVIDERS.into_iter().find(|(name, _)| Some(*name) == way.provider);
    let given = args.username.as_deref().or(preset.and_then(|(_, preset)| preset.username));
    let username =
        given_or_ask(given, "What is the user name there? (nothing for no login)", |text| Ok(text.to_owned()))?;
    if username.is_empty() {
        return if args.password_file.is_some() { Err(usage("a password needs --username too")) } else { Ok(None) };
    }
    let text = match &args.password_file {
        Some(file) => {
            fs::read_to_string(file).map_err(|error| usage(format!("cannot read {}: {error}", file.display())))?
        }
        None => ask_password()?,
    };
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.contains(['\r', '\n', '\0']) {
        return Err(usage("the login needs a password of one line; type it, or give --password-file"));
    }
    Ok(Some((username, Secret::new(password))))
}

/// A TOML string.
fn quoted(text: &(impl ToString + ?Sized)) -> String {
    serde_json::Value::from(text.to_string()).to_string()
}

/// A line that sets the key, or a comment that shows how to.
fn setting(key: &str, value: Option<&impl ToString>, example: &str) -> String {
    match value {
        Some(value) => format!("{key} = {}\n", quoted(value)),
        None => format!("# {key} = {}\n", quoted(example)),
    }
}

/// `old` is the config that this one replaces. Its queue, aliases and local ports stay in use.
fn config_text(answers: &Answers, password_file: &Path, old: Option<&Config>) -> anyhow::Result<String> {
    let mut text = String::from("# `respool check` validates this file. docs/configuration.md lists every key.\n\n");
    text += "# This machine's full name. The default is what `hostname -f` prints.\n";
    text += &setting("hostname", answers.hostname.as_ref(), "web1.example.org");
    text += "# Who reads root's mail, and hears of mail that fails. While nobody is named, root's mail is held.\n";
    text += &format!("postmaster = {}\n", answers.postmaster.as_ref().map_or("[]".into(), quoted));
    let aliases = old.iter().flat_map(|old| &old.local.aliases);
    let aliases = aliases.map(|file| absolute(file.path())).collect::<io::Result<Vec<String>>>()?;
    if !aliases.is_empty() {
        text += &format!("aliases = [{}]\n", aliases.join(", "));
    }

    let listeners = old.iter().flat_map(|old| &old.listeners);
    let plain = listeners.filter(|listener| listener.address.ip().is_loopback() && listener.tls == ListenerTls::None);
    let mut addresses: Vec<String> = plain.map(|listener| listener.address.to_string()).collect();
    if addresses.is_empty() {
        addresses.push("127.0.0.1:2525".into());
    }
    text += "\n# Only this machine may send. For others, change the address and list their networks in `allow`.";
    for address in addresses {
        text += &format!("\n[[listener]]\naddress = {}\n", quoted(&address));
    }

    match old.map(|old| &old.repository) {
        Some(Location::Sqlite(path)) => text += &format!("\n[retry]\nrepository = {}\n", absolute(path)?),
        Some(Location::Postgres(_)) => {
            return Err(usage("the config uses PostgreSQL, which init would lose; edit it instead"));
        }
        None => {}
    }
    Ok(text + &processor_text(answers, password_file))
}

fn absolute(path: &Path) -> io::Result<String> {
    Ok(quoted(&std::path::absolute(path)?.display()))
}

fn processor_text(Answers { way, login, .. }: &Answers, password_file: &Path) -> String {
    let mut text = String::from("\n[processor.outbound]\n");
    if way.is_by_mx() {
        text += "# With no gateway, mail goes to each domain's MX.\n";
    }
    let gateway = way.gateway.as_ref().map(Gateway::to_string);
    for (key, value) in [("provider", way.provider), ("region", way.region.as_deref()), ("gateway", gateway.as_deref())]
    {
        if let Some(value) = value {
            text += &format!("{key} = {}\n", quoted(value));
        }
    }
    let Some((username, _)) = login else { return text };
    let name = password_file.file_name().unwrap_or_default().display();
    text += &format!("username = {}\npassword_file = {}\n", quoted(username), quoted(&name));
    text += "# Many providers take mail only from the account's own address. This sends all mail as that address.\n";
    let needs_own_address = way.provider.is_some_and(|provider| OWN_ADDRESS_ONLY.contains(&provider));
    let own_address = if needs_own_address { Address::parse(username, "") } else { None };
    text + &setting("rewrite_sender", own_address.as_ref(), "relay@example.org")
}

/// `wanted`, or that name with a number if it is taken.
fn free_path(wanted: &Path) -> PathBuf {
    let numbered = (2..u32::MAX).map(|number| wanted.with_added_extension(number.to_string()));
    let mut all = [wanted.to_owned()].into_iter().chain(numbered);
    all.find(|path| path.symlink_metadata().is_err()).unwrap_or_else(|| wanted.to_owned())
}

/// Only the owner may read it. Beside the system's config, so may the folder's group, which is the service's.
fn write_private(path: &Path, text: &str, config: &Path) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        if is_system_file(config) {
            fchown(&file, None, Some(config.parent().unwrap_or(config).metadata()?.gid()))?;
            file.set_permissions(fs::Permissions::from_mode(0o640))?;
        }
        file.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn is_system_file(config: &Path) -> bool {
    std::path::absolute(config).is_ok_and(|path| path == Path::new(SYSTEM_FILE))
}

fn next_steps(file: &Path) -> Vec<String> {
    let test = "printf 'Subject: A test\\n\\nIt works.\\n' | curl -sS --crlf smtp://127.0.0.1:2525 \
                --mail-from you@example.org --mail-rcpt you@example.org -T -";
    let (start, status) = if is_system_file(file) {
        ("systemctl restart respool".to_owned(), "respool status".to_owned())
    } else {
        (format!("respool serve --config {}", file.display()), format!("respool status --config {}", file.display()))
    };
    vec![
        "Next, start the relay:".into(),
        format!("  {start}"),
        "Then send a test, with your own address, and ask about it:".into(),
        format!("  {test}"),
        format!("  {status}"),
    ]
}
