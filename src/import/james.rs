//! The `Retry` and `RemoteDelivery` mailets of Apache James's mailetcontainer.xml.

use std::path::Path;

use roxmltree::{Document, Node, ParsingOptions};

use super::read_text;
use super::sheet::{Sheet, TomlTable};
use crate::config::{ConfigError, Gateway, PASSWORD_PLACEHOLDER};
use crate::mail::dns_name;
use crate::retry::delay_time;

/// What James uses when a mailet has no `maxRetries`.
const USUAL_RETRIES: u64 = 5;
/// Parts of the names of mailets and matchers that sign, scan or filter mail, in lower case.
const GUARDS: [&str; 10] = ["sign", "dkim", "smime", "scan", "spam", "clamav", "attachment", "bayes", "dlp", "icap"];

/// A mailet's parameters. Each is taken out when it is carried over.
struct Mailet {
    class: String,
    matcher: String,
    parameters: Vec<(String, String)>,
}

pub fn james(file: &Path) -> Result<String, ConfigError> {
    let text = read_text(file)?;
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text.trim_start(), options)
        .map_err(|error| ConfigError::new(format!("{} is not valid XML: {error}", file.display())))?;
    let mut mailets: Vec<Mailet> =
        document.descendants().filter(|node| node.has_tag_name("mailet")).map(Mailet::of).collect();
    if !mailets.iter().any(|mailet| ["Retry", "RemoteDelivery"].contains(&&*mailet.class)) {
        return Err(ConfigError::new(format!(
            "{} has no Retry or RemoteDelivery mailet; give James's mailetcontainer.xml",
            file.display()
        )));
    }
    let mut sheet = Sheet::default();
    sheet.advise(
        "Only this machine may relay, on port 2525. Add a [[listener]] for the clients of James's smtpserver.xml.",
    );
    let mut take = |is_it: &dyn Fn(&Mailet) -> bool| Some(mailets.remove(mailets.iter().position(is_it)?));
    let mut shared = take(&|mailet| mailet.class == "Retry");
    let routed: Vec<Mailet> =
        std::iter::from_fn(|| take(&|mailet| mailet.class == "RemoteDelivery" && mailet.route().is_some())).collect();
    let mut outbound = take(&|mailet| mailet.class == "RemoteDelivery" && mailet.matcher == "All")
        .or_else(|| take(&|mailet| mailet.class == "RemoteDelivery"));

    let mut retry = sheet.retry_table();
    let has_both = shared.is_some() && outbound.is_some();
    if let Some(mailet) = shared.as_mut().or(outbound.as_mut()) {
        retry = mailet.schedule(retry, &mut sheet);
        retry.set("debug", mailet.flag("isDebug").then_some(true));
        retry.set("threads", mailet.number("retryThreads").filter(|threads| (1..=10_000).contains(threads)));
    }
    sheet.add(&retry);
    if let Some(mailet) = &mut outbound {
        if mailet.matcher != "All" {
            sheet.leave_out(
                &format!("RemoteDelivery's matcher {}", mailet.matcher),
                "outbound takes all mail that no route does",
            );
        }
        mailet.add_processor("outbound", has_both, &mut sheet)?;
    }
    for (number, mut mailet) in (1..).zip(routed) {
        let name = format!("remote{number}");
        mailet.add_processor(&name, true, &mut sheet)?;
        if let Some(route) = mailet.route() {
            sheet.add(&route.with("processor", name.as_str()));
        }
        mailet.leave_out_rest(&mut sheet);
    }
    shared.iter().chain(&outbound).for_each(|mailet| mailet.leave_out_rest(&mut sheet));
    for mailet in &mailets {
        let what = format!("the mailet {} for {}", mailet.class, mailet.matcher);
        let names = format!("{} {}", mailet.class, mailet.matcher.split('=').next().unwrap_or_default()).to_lowercase();
        if GUARDS.iter().any(|guard| names.contains(guard)) {
            sheet.demand(format!(
                "Replace {what}, which respool does not run. Sign with [[dkim]], and scan at the next hop."
            ));
        } else {
            sheet.leave_out(&what, "");
        }
    }
    sheet.finish(file)
}

impl Mailet {
    fn of(node: Node<'_, '_>) -> Self {
        let parameter = |child: Node<'_, '_>| {
            let text: String = child.children().filter(Node::is_text).filter_map(|part| part.text()).collect();
            (child.tag_name().name().to_owned(), text.trim().to_owned())
        };
        let negated = node.attribute("notmatch").map(|matcher| format!("not {matcher}"));
        Self {
            class: node.attribute("class").unwrap_or_default().trim().rsplit('.').next().unwrap_or_default().into(),
            matcher: negated.unwrap_or_else(|| node.attribute("match").unwrap_or("All").trim().into()),
            parameters: node.children().filter(Node::is_element).map(parameter).collect(),
        }
    }

    /// James joins the values of a repeated element with commas. A parameter that `read` refuses is not taken out.
    fn take<T>(&mut self, name: &str, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let values: Vec<&str> =
            self.parameters.iter().filter(|(key, _)| key == name).map(|(_, value)| &**value).collect();
        if values.is_empty() {
            return None;
        }
        let value = read(&values.join(","))?;
        self.parameters.retain(|(key, _)| key != name);
        Some(value)
    }

    fn text(&mut self, name: &str) -> Option<String> {
        self.take(name, |text| Some(text.to_owned()).filter(|text| !text.is_empty()))
    }

    fn number(&mut self, name: &str) -> Option<u64> {
        self.take(name, |text| text.parse::<u32>().ok().map(u64::from))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.text(name).is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    /// James stops reading at a bad item, never makes fewer retries than the list has, and repeats the last delay.
    fn schedule(&mut self, table: TomlTable, sheet: &mut Sheet) -> TomlTable {
        let written = self.text("delayTime").unwrap_or_default();
        let mut items = Vec::new();
        let mut listed = 0;
        for item in written
            .split(',')
            .map(|item| item.split_whitespace().collect::<Vec<_>>().join(" "))
            .filter(|item| !item.is_empty())
        {
            let runs = delay_time::parse(&item).map(|parsed| parsed.runs).unwrap_or_default();
            let [run] = runs[..] else {
                sheet.leave_out(
                    &format!("{}'s delayTime from {item:?} on", self.class),
                    "James cannot read it either, and stops there",
                );
                break;
            };
            listed += u64::from(run.count);
            if run.count > 0 {
                items.push(item);
            }
        }
        if items.is_empty() {
            items.push("6 hours".into());
            listed = 1;
        }
        let asked = self.number("maxRetries").unwrap_or(USUAL_RETRIES);
        if asked < listed {
            sheet.advise(format!(
                "{} makes the {listed} retries of its delayTime, although its maxRetries is {asked}.",
                self.class
            ));
        }
        table.with("delay_time", items.join(", ")).with("max_retries", asked.max(listed))
    }

    fn route(&self) -> Option<TomlTable> {
        let (matcher, list) = self.matcher.split_once('=')?;
        let (key, prefix) = match matcher.trim() {
            "HostIs" => ("recipient", "*@"),
            "RecipientIs" => ("recipient", ""),
            "SenderHostIs" => ("sender", "*@"),
            "SenderIs" => ("sender", ""),
            _ => return None,
        };
        let patterns: Vec<String> =
            list.split([',', ' ']).filter(|item| !item.is_empty()).map(|item| format!("{prefix}{item}")).collect();
        let is_sound =
            !patterns.is_empty() && patterns.iter().all(|pattern| crate::mail::Address::parse(pattern, "").is_some());
        is_sound.then(|| TomlTable::new("[[route]]").with(key, patterns))
    }

    fn add_processor(&mut self, name: &str, has_own_schedule: bool, sheet: &mut Sheet) -> Result<(), ConfigError> {
        let is_implicit = self.flag("sslEnable");
        let port = self.number("gatewayPort").unwrap_or(if is_implicit { 465 } else { 25 });
        let gateway =
            |host: &str| if host.contains(':') { host.parse() } else { format!("{host}:{port}").parse::<Gateway>() };
        let list = |hosts: &str| {
            hosts.split(',').map(|host| Some(gateway(host.trim()).ok()?.to_string())).collect::<Option<Vec<_>>>()
        };
        let gateways = self.take("gateway", list);
        // An unreadable gateway cannot just be left out: mail would go straight to each domain.
        if self.text("gateway").is_some() {
            return Err(ConfigError::new(
                "RemoteDelivery's gateway is not a list of hosts; write the hosts into the file",
            ));
        }
        let tls = match (is_implicit, &gateways) {
            (false, _) => None,
            (true, Some(_)) => Some("implicit"),
            (true, None) => {
                sheet.advise(format!(
                    "MX hosts take no implicit TLS, so for sslEnable processor {name} requires STARTTLS."
                ));
                Some("required")
            }
        };
        let mut table =
            TomlTable::new(format!("[processor.{name}]")).with("type", "smtp").with("gateway", gateways.clone());
        let username = if gateways.is_some() {
            self.text("gatewayUsername").or_else(|| self.text("gatewayusername"))
        } else {
            None
        };
        // Take startTLS out and ignore its value: respool uses TLS wherever TLS is offered.
        self.flag("startTLS");
        table.set("tls", tls);
        if let Some(username) = username {
            self.text("gatewayPassword");
            table = table.with("username", username).with("password", PASSWORD_PLACEHOLDER);
            sheet.advise(format!("Replace the password of processor {name} with James's gatewayPassword. A login needs TLS with a valid certificate."));
        }
        table.set("helo", self.take("heloName", dns_name));
        table.set("timeout", self.number("timeout").filter(|millis| *millis > 0).map(|millis| format!("{millis} ms")));
        sheet.add(&table);
        if has_own_schedule {
            let retry = self.schedule(TomlTable::new(format!("[processor.{name}.retry]")), sheet);
            sheet.add(&retry);
        }
        Ok(())
    }

    fn leave_out_rest(&self, sheet: &mut Sheet) {
        for (name, value) in &self.parameters {
            let is_secret = name.to_lowercase().contains("pass") || value.contains('@');
            let reason = match &**name {
                "errorProcessor" | "bounceProcessor" => {
                    "mail that is given up becomes a dead letter, and its sender is told"
                }
                _ => "",
            };
            sheet.leave_out(
                &format!("{}'s {name} = {}", self.class, if is_secret { "(hidden)" } else { value }),
                reason,
            );
        }
    }
}
