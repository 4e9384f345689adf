//! `sendmail`, `mailq` and `newaliases`.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use super::output::remark;
use super::{mailq, runtime};
use crate::config::{Loader, Overrides, Secrets, Sendmail, Watched};
use crate::format::counted;
use crate::sendmail::flags::{Flags, Mode};
use crate::sendmail::{self, Dropbox, SendmailError};

/// The size limit for a user who cannot read the config. The relay bounces mail that is over its own limit.
const LARGEST_MESSAGE: u64 = 1 << 30;

const HELP: &str = "\
Usage: sendmail [OPTION...] [RECIPIENT...] < MESSAGE

  -t                also take the recipients from To, Cc and Bcc
  -i, -oi           do not end the message at a line with only a dot
  -f, -r ADDRESS    the envelope's sender [default: your user name]
  -F NAME           the sender's name, if the message has no From
  -N WHEN           report never, or on any of success,failure,delay
  -R full|hdrs      what a report returns
  -V ID             the envelope's id in reports
  -bs               speak SMTP on standard input and output
  -bp               list the queue, as mailq does
  -bi               check the alias files, as newaliases does
  -C, --config FILE find the drop folder in this config

-bm is the default. -B, -c, -e, -q, -v and the other -o options change nothing.";

/// Runs `sendmail`, `mailq` or `newaliases`, whose options clap does not parse. `None` for any other command.
pub fn run_if_meant() -> Option<ExitCode> {
    let mut arguments: Vec<String> = std::env::args_os().map(|argument| argument.display().to_string()).collect();
    if arguments.is_empty() {
        return None;
    }
    let program = arguments.remove(0);
    let mode = match Path::new(&program).file_name()?.to_str()? {
        // mailx calls it by the second name.
        "sendmail" | "send-mail" => Mode::Submit,
        "mailq" => Mode::ListQueue,
        "newaliases" => Mode::CheckAliases,
        _ => {
            let place = place_of_command(&arguments)?;
            if arguments[place] != "sendmail" {
                return None;
            }
            // Before the subcommand, `-c` names the config. Among sendmail's own options it means nothing.
            for option in arguments[..place].iter_mut().filter(|option| option.starts_with("-c")) {
                option.replace_range(..2, "-C");
            }
            arguments.remove(place);
            Mode::Submit
        }
    };
    Some(match Flags::parse(mode, arguments).and_then(|flags| run(&flags)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            remark(&format!("sendmail: {failure}"));
            failure.exit_code().into()
        }
    })
}

/// The index of the subcommand, which may come after global options.
fn place_of_command(arguments: &[String]) -> Option<usize> {
    let is_value = |place: usize| place > 0 && ["-c", "--config", "--repository"].contains(&&*arguments[place - 1]);
    (0..arguments.len()).find(|place| !is_value(*place) && !arguments[*place].starts_with('-'))
}

fn run(flags: &Flags) -> Result<(), SendmailError> {
    let file = flags.config.clone().or_else(|| std::env::var_os("RESPOOL_CONFIG").map(Into::into));
    let loader = Loader::new(file, Overrides { repository: flags.repository.clone(), ..Overrides::default() });
    match flags.mode {
        Mode::Submit => sendmail::submit(flags, &dropbox(&loader, flags), io::stdin().lock()),
        Mode::Smtp => {
            sendmail::converse(&dropbox(&loader, flags), io::stdin().lock(), io::stdout()).map_err(SendmailError::Input)
        }
        Mode::ListQueue => {
            let listed =
                runtime().map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(mailq::list(&loader)));
            let advice = "cannot list the queue, which is for root and the relay's user";
            listed.or_else(|error| {
                if super::is_broken_pipe(&error) {
                    Ok(())
                } else {
                    Err(SendmailError::NoQueue(format!("{advice}: {error:#}")))
                }
            })
        }
        Mode::CheckAliases => check_aliases(&loader),
        Mode::Nothing => Ok(()),
        Mode::Help => {
            let _ = io::Write::write_all(&mut io::stdout(), [HELP, "\n"].concat().as_bytes());
            Ok(())
        }
    }
}

/// The relay reads the files by itself, so there is nothing to compile.
fn check_aliases(loader: &Loader) -> Result<(), SendmailError> {
    let config = loader.load(Secrets::Skip).map_err(|error| SendmailError::BadAliases(error.to_string()))?;
    if config.local.aliases.is_empty() {
        remark("respool uses no aliases, because its config names no file. Add aliases = \"/etc/aliases\" at its top.");
    }
    for file in &config.local.aliases {
        for warning in file.load().map_err(SendmailError::BadAliases)? {
            remark(&format!("warning: {warning}"));
        }
        let line = format!("{}: {}\n", file.path().display(), counted(file.contents().count() as u64, "entry"));
        let _ = io::Write::write_all(&mut io::stdout(), line.as_bytes());
    }
    Ok(())
}

/// Most users may not read the config, and a config that is being edited must not stop their mail.
fn dropbox(loader: &Loader, flags: &Flags) -> Dropbox {
    match loader.load(Secrets::Skip) {
        Ok(config) if loader.file.is_some() => {
            Dropbox { folder: config.sendmail.directory, message_size: config.limits.message_size }
        }
        unusable => {
            if let (Err(error), Some(_)) = (unusable, &flags.config) {
                remark(&format!("warning: the config is not used: {error}"));
            }
            let named = std::env::var_os("RESPOOL__SENDMAIL__DIRECTORY").filter(|folder| !folder.is_empty());
            Dropbox { folder: named.unwrap_or(Sendmail::USUAL_DIRECTORY.into()).into(), message_size: LARGEST_MESSAGE }
        }
    }
}
