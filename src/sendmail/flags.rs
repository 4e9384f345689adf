//! The options of `sendmail`. They are older than any convention, so no library reads them.

use std::path::PathBuf;

use super::SendmailError;
use super::drop_file::DropRequest;
use crate::mail::{Address, LocalNames, Notify, Return, address_list};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Submit,
    /// Speak SMTP on standard input and output.
    Smtp,
    ListQueue,
    CheckAliases,
    /// The relay runs the queue by itself.
    Nothing,
    Help,
}

#[derive(Default)]
pub struct Flags {
    pub mode: Mode,
    pub config: Option<PathBuf>,
    pub repository: Option<String>,
    pub(super) takes_header_recipients: bool,
    pub(super) ignores_dots: bool,
    pub(super) full_name: Option<String>,
    pub(super) notify: Option<String>,
    pub(super) recipients: Vec<String>,
    pub(super) request: DropRequest,
}

/// The option letters that take a value.
const WITH_VALUE: &str = "ABCFLNORVXbefhopr";

impl Flags {
    /// `mode` is what the program's name implies.
    pub fn parse(mode: Mode, arguments: impl IntoIterator<Item = String>) -> Result<Self, SendmailError> {
        let mut flags = Self { mode, ..Self::default() };
        let mut arguments = arguments.into_iter();
        while let Some(argument) = arguments.next() {
            let mut value = |joined: &str| match joined {
                "" => arguments.next().ok_or_else(|| SendmailError::Usage(format!("{argument} needs a value"))),
                joined => Ok(joined.to_owned()),
            };
            match (argument.split_once('=').unwrap_or((&argument, "")), argument.strip_prefix('-')) {
                (("--", ""), _) => {
                    arguments.by_ref().for_each(|list| flags.recipients.extend(addresses(list.as_bytes())))
                }
                (("--help", ""), _) => flags.mode = Mode::Help,
                (("--config", joined), _) => flags.config = Some(value(joined)?.into()),
                (("--repository", joined), _) => flags.repository = Some(value(joined)?),
                (_, Some(letters)) => {
                    for (at, letter) in letters.char_indices() {
                        let rest = &letters[at + letter.len_utf8()..];
                        if letter == 'q' {
                            flags.mode = Mode::Nothing;
                            break;
                        } else if WITH_VALUE.contains(letter) {
                            flags.set(letter, value(rest)?)?;
                            break;
                        }
                        flags.switch_on(letter)?;
                    }
                }
                (_, None) => flags.recipients.extend(addresses(argument.as_bytes())),
            }
        }
        Ok(flags)
    }

    fn switch_on(&mut self, letter: char) -> Result<(), SendmailError> {
        match letter {
            't' => self.takes_header_recipients = true,
            'i' => self.ignores_dots = true,
            'I' => self.mode = Mode::CheckAliases,
            'G' | 'U' | 'c' | 'm' | 'n' | 'v' => {}
            _ => return Err(SendmailError::Usage(format!("unknown option -{letter}; --help lists the options"))),
        }
        Ok(())
    }

    fn set(&mut self, letter: char, value: String) -> Result<(), SendmailError> {
        let bad = |advice: &str| SendmailError::Usage(format!("bad value {value:?} for -{letter}; write {advice}"));
        match (letter, value.as_str()) {
            ('b', "m") => self.mode = Mode::Submit,
            ('b', "s") => self.mode = Mode::Smtp,
            ('b', "p") => self.mode = Mode::ListQueue,
            ('b', "i") => self.mode = Mode::CheckAliases,
            ('b', _) => return Err(bad("-bm, -bs, -bp or -bi")),
            ('C', _) => self.config = Some(value.into()),
            ('o', "i") => self.ignores_dots = true,
            ('f' | 'r', "" | "<>") => self.request.sender = Some(String::new()),
            ('f' | 'r', _) => match &addresses(value.as_bytes())[..] {
                [sender] if is_address(sender) => self.request.sender = Some(sender.clone()),
                _ => return Err(bad("one address")),
            },
            ('F', _) => self.full_name = Some(value),
            ('N', _) => {
                let notify = Notify::parse(&value.replace(' ', ""));
                self.notify = Some(notify.ok_or_else(|| bad("never, or any of success,failure,delay"))?.to_string());
            }
            ('R', _) => {
                self.request.ret = Some(Return::parse(&value).ok_or_else(|| bad("full or hdrs"))?.as_str().into())
            }
            ('V', _) => self.request.envid = Some(value),
            // The other options tune other mail servers, and are ignored. For -B, the bytes themselves say whether
            // they are 8-bit.
            _ => {}
        }
        Ok(())
    }
}

/// What stands for an address in a list that is written as in a To field. As in Postfix, a space will do for a comma.
pub(super) fn addresses(list: &[u8]) -> Vec<String> {
    let mut found = Vec::new();
    for mailbox in address_list::mailboxes(list) {
        let is_bracketed = list[..mailbox.address.start].trim_ascii_end().ends_with(b"<");
        let text = &list[mailbox.address];
        let parts = if is_bracketed { vec![text] } else { address_list::words(text) };
        for part in parts {
            found.push(address_list::bare(part).unwrap_or_else(|| String::from_utf8_lossy(part).into_owned()));
        }
    }
    found.retain(|text| !text.is_empty());
    found
}

pub(super) fn is_address(text: &str) -> bool {
    !text.contains(char::REPLACEMENT_CHARACTER) && Address::parse(text, LocalNames::OF_BARE_NAME).is_some()
}
