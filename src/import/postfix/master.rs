//! The services of master.cf.

use std::cell::Cell;
use std::path::Path;

use super::settings::{WrittenSettings, logical_lines, split_outside_braces, without_braces};
use crate::config::ConfigError;
use crate::import::read_text;
use crate::import::sheet::Sheet;

/// Postfix's own machinery, which every master.cf lists.
const INTERNAL: &str = "anvil bounce cleanup discard dnsblog error flush lmtp local oqmgr pickup postlogd proxymap qmgr scache \
                        showq smtp tlsmgr tlsproxy trivial-rewrite verify virtual";

pub struct Service {
    pub name: String,
    pub kind: String,
    pub program: String,
    pub options: WrittenSettings,
    pub is_used: Cell<bool>,
}

pub fn read(folder: &Path, sheet: &mut Sheet) -> Result<Vec<Service>, ConfigError> {
    let file = folder.join("master.cf");
    let text = if file.exists() {
        read_text(&file)?
    } else {
        sheet.advise("There is no master.cf, so the usual listener on port 25 is assumed.");
        "smtp inet n - n - - smtpd".into()
    };
    let service = |(number, line): (usize, String)| {
        let fields = split_outside_braces(&line, char::is_whitespace);
        let [name, kind, _, _, _, _, _, program, arguments @ ..] = &fields[..] else {
            return Err(ConfigError::new(format!("{}:{number}: a service needs eight fields", file.display())));
        };
        let joined = arguments.iter().filter_map(|argument| argument.strip_prefix("-o"));
        let apart = arguments.windows(2).filter(|pair| pair[0] == "-o").map(|pair| pair[1].as_str());
        let mut options = WrittenSettings::default();
        let settings = joined.chain(apart).filter_map(|option| without_braces(option).split_once('='));
        options.values.extend(settings.map(|(name, value)| (name.trim().into(), value.trim().into())));
        Ok(Service {
            name: name.clone(),
            kind: kind.clone(),
            program: program.clone(),
            options,
            is_used: Cell::new(false),
        })
    };
    logical_lines(&text).into_iter().map(service).collect()
}

pub fn leave_out_unused(services: &[Service], sheet: &mut Sheet) {
    for service in services {
        if service.is_used.get() || INTERNAL.split_whitespace().any(|program| program == service.program) {
            service.options.leave_out_unused(&format!("master.cf, {}: ", service.name), sheet);
        } else {
            sheet.leave_out(&format!("master.cf: the service {} ({})", service.name, service.program), "");
        }
    }
}
