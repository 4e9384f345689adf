//! The options of `sendmail`. They are older than any convention, so no library reads them.

use std::path::PathBuf;

use super::SendmailError;
use super::drop_file::DropRequest;
use crate::mail::{Address, Notify, Return, address_list};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Submit,
    /// Speak SMTP on standard input and output.
    Smtp,
    ListQueue,
    /// Aliases are rules, and the relay runs the queue by itself.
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
const WITH_VALUE: &str = "ABCFLNORVXbcfhopr";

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
                (("--", ""), _) => arguments.by_ref().try_for_each(|list| flags.add_recipients(&list))?,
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
                (_, None) => flags.add_recipients(&argument)?,
            }
        }
        Ok(flags)
    }

    fn switch_on(&mut self, letter: char) -> Result<(), SendmailError> {
        match letter {
            't' => self.takes_header_recipients = true,
            'i' => self.ignores_dots = true,
            'I' => self.mode = Mode::Nothing,
            'G' | 'U' | 'm' | 'n' | 'v' => {}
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
            ('b', "i") => self.mode = Mode::Nothing,
            ('b', _) => return Err(bad("-bm, -bs, -bp or -bi")),
            ('c' | 'C', _) => self.config = Some(value.into()),
            ('o', "i") => self.ignores_dots = true,
            ('f' | 'r', "" | "<>") => self.request.sender = Some(String::new()),
            ('f' | 'r', _) => match addresses(value.as_bytes()).as_deref() {
                Some([sender]) => self.request.sender = Some(sender.clone()),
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

    fn add_recipients(&mut self, list: &str) -> Result<(), SendmailError> {
        let found =
            addresses(list.as_bytes()).ok_or_else(|| SendmailError::Usage(format!("{list:?} is not an address")))?;
        self.recipients.extend(found);
        Ok(())
    }
}

/// The addresses in a list that is written as in a To field. `None` if any address is bad.
pub(super) fn addresses(list: &[u8]) -> Option<Vec<String>> {
    let address = |mailbox: address_list::Mailbox| {
        address_list::bare(&list[mailbox.address]).filter(|text| Address::parse(text, "localhost").is_some())
    };
    address_list::mailboxes(list).into_iter().filter(|mailbox| !mailbox.address.is_empty()).map(address).collect()
}
