//! Keys that are set by the environment. They are laid over the file before anything reads it.

use std::collections::BTreeMap;
use std::ops::Range;

use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};

use super::ConfigError;
use crate::format::printable;

const PREFIX: &str = "RESPOOL__";
const LISTEN: &str = "RESPOOL_LISTEN";
const ALLOW: &str = "RESPOOL_ALLOW";
const GATEWAY: &str = "RESPOOL_GATEWAY";
const HTTP: &str = "RESPOOL_HTTP";
const HOSTNAME: &str = "RESPOOL_HOSTNAME";
const POSTMASTER: &str = "RESPOOL_POSTMASTER";

/// Short variable names and the keys that they set, in the order in which they apply. `*` is every listener.
const SHORT_FORMS: [(&str, &str); 11] = [
    (LISTEN, "listener.*.address"),
    (ALLOW, "listener.*.allow"),
    (GATEWAY, "processor.outbound.gateway"),
    (HTTP, "http.address"),
    ("RESPOOL_REPOSITORY", "retry.repository"),
    (HOSTNAME, "hostname"),
    (POSTMASTER, "postmaster"),
    ("RESPOOL_PROVIDER", "processor.outbound.provider"),
    ("RESPOOL_USERNAME", "processor.outbound.username"),
    ("RESPOOL_PASSWORD", "processor.outbound.password"),
    ("RESPOOL_PASSWORD_FILE", "processor.outbound.password_file"),
];
/// These are no secret and name no file, so they may be kept in the repository.
const HARMLESS: [&str; 6] = [LISTEN, ALLOW, GATEWAY, HTTP, HOSTNAME, POSTMASTER];
/// Kubernetes sets names such as `RESPOOL_PORT` for a service called respool, and those are further from any of ours.
const MAX_TYPOS: usize = 2;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Environment(BTreeMap<String, String>);

/// One variable, and where it stands in the text that errors point into.
pub struct Variable {
    pub name: String,
    pub keys: Vec<String>,
    pub start: usize,
    value: Range<usize>,
}

type Node<'a> = Spanned<DeValue<'a>>;

impl Environment {
    pub fn of_process() -> Self {
        let all = std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let is_ours = |name: &str| is_known(name) || is_stray(name) || meant_by(name).is_some();
        // Compose and Helm set a variable that was left out to nothing.
        Self(all.filter(|(name, value)| is_ours(name) && !value.trim().is_empty()).collect())
    }

    /// The variables that may be kept in the repository.
    pub fn harmless(&self) -> Self {
        self.only(|name| HARMLESS.contains(&name))
    }

    pub fn only(&self, is_kept: impl Fn(&str) -> bool) -> Self {
        let mut kept = self.clone();
        kept.0.retain(|name, _| is_kept(name));
        kept
    }

    /// The variables that set keys of the config `file`. A variable that a key `X_env` names only holds a secret.
    pub(super) fn settings_for(&self, file: &str) -> Result<Self, ConfigError> {
        if self.0.is_empty() {
            return Ok(Self::default());
        }
        let naming_secrets = self.0.iter().filter(|(name, _)| name.starts_with(PREFIX) && name.ends_with("_ENV"));
        let mut secrets: Vec<String> = naming_secrets.map(|(_, value)| value.trim().to_owned()).collect();
        // A file that is not TOML gets its error later.
        if let Ok(root) = DeTable::parse(file) {
            find_secret_variables("", &DeValue::Table(root.into_inner()), &mut secrets);
        }
        let settings = self.only(|name| !secrets.iter().any(|secret| secret == name));
        match settings.0.keys().find_map(|name| Some((name, meant_by(name)?))) {
            Some((name, meant)) => Err(ConfigError::new(format!(
                "respool knows no variable {}; did you mean {meant}? If not, unset it",
                printable(name, 100)
            ))),
            None => Ok(settings),
        }
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let warning = |name: &String| {
            format!("the variable {} does nothing; docs/configuration.md lists those that do", printable(name, 100))
        };
        self.0.keys().filter(|name| is_stray(name)).map(warning)
    }

    pub fn remove_gateway(&mut self) {
        self.0.remove(GATEWAY);
    }

    pub fn over(&self, below: Self) -> Self {
        Self(below.0.into_iter().chain(self.0.clone()).collect())
    }

    /// Adds a line to `text` for each variable. The long forms come last, and so win.
    pub(super) fn append_to(&self, text: &mut String) -> Vec<Variable> {
        let mut variables = Vec::new();
        for (name, path) in SHORT_FORMS {
            if let Some(value) = self.0.get(name) {
                let keys = path.split('.').map(str::to_owned).collect();
                variables.push(Variable::append(text, name, value, keys));
            }
        }
        for (name, value) in &self.0 {
            if let Some(path) = name.strip_prefix(PREFIX) {
                let keys = path.split("__").map(str::to_lowercase).collect();
                variables.push(Variable::append(text, name, value, keys));
            }
        }
        variables
    }
}

fn is_known(name: &str) -> bool {
    name.starts_with(PREFIX) || SHORT_FORMS.iter().any(|(short, _)| *short == name)
}

/// Whether `name` looks like one of ours but does nothing. Commands read the first three, and Kubernetes sets the rest.
fn is_stray(name: &str) -> bool {
    let has_a_use = ["RESPOOL_CONFIG", "RESPOOL_TOKEN", "RESPOOL_MIGRATE_TO"].contains(&name)
        || ["_PORT", "_SERVICE_"].iter().any(|part| name.contains(part));
    name.starts_with("RESPOOL_") && !is_known(name) && !has_a_use
}

/// The variable of which `name` is a near miss.
fn meant_by(name: &str) -> Option<String> {
    if is_known(name) {
        return None;
    }
    let name = name.to_ascii_uppercase();
    if let Some(path) = name.strip_prefix("RESPOOL_")
        && name.contains("__")
    {
        return Some(format!("{PREFIX}{}", printable(path.trim_start_matches('_'), 100)));
    }
    let typos = SHORT_FORMS.iter().map(|(short, _)| (strsim::damerau_levenshtein(&name, short), *short));
    typos.min().filter(|(typos, _)| *typos <= MAX_TYPOS).map(|(_, short)| short.to_owned())
}

fn find_secret_variables(key: &str, value: &DeValue<'_>, found: &mut Vec<String>) {
    match value {
        DeValue::String(name) if key.ends_with("_env") => found.push(name.trim().to_owned()),
        DeValue::Array(items) => items.iter().for_each(|item| find_secret_variables(key, item.get_ref(), found)),
        DeValue::Table(entries) => {
            entries.iter().for_each(|(key, value)| find_secret_variables(key.get_ref(), value.get_ref(), found))
        }
        _ => {}
    }
}

/// `text` is what `append_to` has made.
pub(super) fn lay_over<'a>(root: &mut Node<'a>, text: &'a str, variables: &[Variable]) -> Result<(), ConfigError> {
    let mut variables: Vec<&Variable> = variables.iter().collect();
    // Sort list indexes as numbers, or item 10 would come before item 2. The short forms sort first.
    let in_order = |key: &String| (key.parse::<usize>().ok(), key.clone());
    variables
        .sort_by_key(|one| one.name.starts_with(PREFIX).then(|| one.keys.iter().map(in_order).collect::<Vec<_>>()));
    for variable in variables {
        let value = variable.parse(text);
        let laid = match value.get_ref().as_array() {
            Some(addresses) if variable.name == LISTEN => variable.replace_listeners(root, addresses),
            _ => variable.set(root, &variable.keys, &value),
        };
        laid.map_err(|problem| ConfigError::new(format!("{}: {problem}", variable.name)))?;
    }
    Ok(())
}

impl Variable {
    /// Adds the line `name=value` to `text`, and records where that line is.
    fn append(text: &mut String, name: &str, value: &str, keys: Vec<String>) -> Self {
        // A Kubernetes secret that was made from a file keeps the file's line end.
        let value = value.trim_end_matches(['\r', '\n']);
        let start = text.len() + 1;
        text.extend(["\n", name, "=", value]);
        Self { name: name.to_owned(), keys, start, value: text.len() - value.len()..text.len() }
    }

    /// Numbers and flags are read from text anyway, so only lists and tables need TOML.
    fn parse<'a>(&self, text: &'a str) -> Node<'a> {
        let written = &text[self.value.clone()];
        let plain = |part: &'a str| Spanned::new(self.value.clone(), DeValue::String(part.into()));
        match DeValue::parse(written.trim()).map(Spanned::into_inner) {
            Ok(value @ (DeValue::Array(_) | DeValue::Table(_))) => self.adopt(value),
            _ if [LISTEN, ALLOW, GATEWAY, POSTMASTER].contains(&&*self.name) => {
                let items = written.split(',').map(str::trim).filter(|item| !item.is_empty());
                Spanned::new(self.value.clone(), DeValue::Array(items.map(plain).collect()))
            }
            _ => plain(written),
        }
    }

    /// Makes every part of `value` point at this variable.
    fn adopt<'a>(&self, value: DeValue<'a>) -> Node<'a> {
        let value = match value {
            DeValue::Array(items) => {
                DeValue::Array(items.into_iter().map(|item| self.adopt(item.into_inner())).collect())
            }
            DeValue::Table(entries) => {
                let entries = entries.into_iter().map(|(key, value)| (key.into_inner(), value.into_inner()));
                DeValue::Table(entries.map(|(key, value)| (self.key(key), self.adopt(value))).collect())
            }
            plain => plain,
        };
        Spanned::new(self.value.clone(), value)
    }

    fn key<T>(&self, key: T) -> Spanned<T> {
        Spanned::new(self.start..self.start, key)
    }

    fn empty_table<'a>(&self) -> Node<'a> {
        self.adopt(DeValue::Table(DeTable::new()))
    }

    fn set<'a>(&self, node: &mut Node<'a>, keys: &[String], value: &Node<'a>) -> Result<(), String> {
        let Some((key, rest)) = keys.split_first() else {
            *node = value.clone();
            return Ok(());
        };
        let index = key.parse::<usize>().ok();
        if index.is_some() || key == "*" {
            let items = self.as_list(node)?;
            if index == Some(items.len()) || items.is_empty() {
                items.push(self.empty_table());
            }
            let count = items.len();
            return match index.map(|index| items.get_mut(index)) {
                None => items.iter_mut().try_for_each(|item| self.set(item, rest, value)),
                Some(Some(item)) => self.set(item, rest, value),
                Some(None) => Err(format!("it leaves a gap in a list of {count}; items are numbered from 0")),
            };
        }
        let DeValue::Table(table) = node.get_mut() else {
            return Err(format!("no table stands before {key}; an item of a list needs its number, as in LISTENER__0"));
        };
        // A variable's name has neither lower case nor hyphens.
        let written =
            table.keys().map(Spanned::get_ref).find(|known| known.to_lowercase().replace(['-', '.'], "_") == *key);
        let key = written.cloned().unwrap_or_else(|| key.clone().into());
        if rest.is_empty() {
            table.remove(&*key);
        }
        self.set(table.entry(self.key(key)).or_insert_with(|| self.empty_table()), rest, value)
    }

    /// A list of one needs no brackets.
    fn as_list<'n, 'a>(&self, node: &'n mut Node<'a>) -> Result<&'n mut DeArray<'a>, String> {
        if !node.get_ref().is_array() {
            *node = Spanned::new(node.span(), DeValue::Array([node.clone()].into_iter().collect()));
        }
        let DeValue::Array(items) = node.get_mut() else { return Err("it names no list".into()) };
        Ok(items)
    }

    /// Makes one listener for each address. Each listener has the first listener's settings, as with `--listen`.
    fn replace_listeners<'a>(&self, root: &mut Node<'a>, addresses: &DeArray<'a>) -> Result<(), String> {
        let written = root.get_ref().get("listener");
        let first = written.and_then(|all| all.get_ref().as_array().map_or(Some(all), |all| all.first()));
        let first = first.cloned().unwrap_or_else(|| self.empty_table());
        let mut listeners = DeArray::new();
        for address in addresses {
            let mut listener = first.clone();
            self.set(&mut listener, &["address".into()], address)?;
            listeners.push(listener);
        }
        self.set(root, &["listener".into()], &Spanned::new(self.value.clone(), DeValue::Array(listeners)))
    }
}
