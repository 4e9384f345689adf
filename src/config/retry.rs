//! `[retry]` and each processor's own `retry` table.

use std::time::Duration;

use super::ConfigError;
use super::reader::{Result, Table, Value};
use crate::format::nearest;
use crate::mail::header::is_name_byte;
use crate::retry::{Backoff, Fault, Jitter, MaxRetries, Name, Policy, Preprocess, Schedule, Timer, delay_time};

/// Keys that only `[retry]` has.
pub const SHARED_KEYS: &str =
    "repository retryRepository repository_file repository_env threads retryThreads debug isDebug history";
pub const POLICY_KEYS: &str = "delay_time delayTime max_retries maxRetries exponential jitter \
    retry_processor retryProcessor error_processor errorProcessor expire_after warn_after failure_timer preprocess";
const SCHEDULE_KEYS: [&str; 6] = ["delay_time", "delayTime", "max_retries", "maxRetries", "exponential", "jitter"];
const BACKOFF_KEYS: &str = "initial multiplier max";
/// Ends unlimited retries. RFC 5321, section 4.5.4.1, advises giving up after at least four or five days.
const DEFAULT_EXPIRY: Duration = Duration::from_hours(5 * 24);

/// The retry keys of one table. A field is `None` if its key was not written.
#[derive(Clone, Default)]
pub struct Written {
    /// A processor inherits the schedule and the jitter of `[retry]` together, or neither.
    schedule: Option<(Schedule, Jitter)>,
    retry_processor: Option<Name>,
    error_processor: Option<Name>,
    expire_after: Option<Option<Duration>>,
    warn_after: Option<Option<Duration>>,
    timers: [WrittenBackoff; 4],
    add_headers: Option<Vec<(String, String)>>,
    remove_headers: Option<Vec<String>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct WrittenBackoff {
    initial: Option<Duration>,
    multiplier: Option<f64>,
    max: Option<Duration>,
}

impl WrittenBackoff {
    fn read(table: &Table<'_>) -> Result<Self> {
        let multiplier = |value: &Value<'_>| {
            value.number(1.0..=f64::MAX).map_err(|_| value.error("write a finite number of at least 1"))
        };
        let written = Self {
            initial: table.read("initial", Value::positive_duration)?,
            multiplier: table.read("multiplier", multiplier)?,
            max: table.read("max", Value::positive_duration)?,
        };
        if let Some(initial) = written.initial
            && let Some(max) = written.max
            && max < initial
        {
            return Err(table.error("has a max below its initial"));
        }
        Ok(written)
    }

    fn or(self, other: Self) -> Self {
        Self {
            initial: self.initial.or(other.initial),
            multiplier: self.multiplier.or(other.multiplier),
            max: self.max.or(other.max),
        }
    }

    fn over(self, default: Backoff) -> Backoff {
        Backoff {
            initial: self.initial.unwrap_or(default.initial),
            multiplier: self.multiplier.unwrap_or(default.multiplier),
            max: self.max.unwrap_or(default.max),
        }
    }

    fn timer(self, fault: Fault) -> Timer {
        let backoff = self.over(Timer::built_in(fault).backoff);
        // A built-in bound gives way to a written one.
        let max = self.max.unwrap_or(backoff.max.max(backoff.initial));
        Timer {
            backoff: Backoff { initial: backoff.initial.min(max), max, ..backoff },
            is_written: self != Self::default(),
        }
    }
}

impl Written {
    /// `processors` are the defined names, each with whether it is of type `smtp`.
    pub fn read(table: &Table<'_>, processors: &[(Name, bool)], warnings: &mut Vec<String>) -> Result<Self> {
        let has_schedule = SCHEDULE_KEYS.iter().any(|key| table.get(key).is_some());
        let processor = |keys: [&str; 2], must_send: bool| -> Result<Option<Name>> {
            table.one_of(&keys)?.map(|value| processor_name(&value, processors, must_send)).transpose()
        };
        let preprocess = table.table("preprocess")?.only("add_headers remove_headers")?;
        Ok(Self {
            schedule: if has_schedule { Some((schedule(table, warnings)?, jitter(table)?)) } else { None },
            retry_processor: processor(["retry_processor", "retryProcessor"], true)?,
            error_processor: processor(["error_processor", "errorProcessor"], false)?,
            expire_after: table.read("expire_after", Value::duration_or_never)?,
            warn_after: table.read("warn_after", Value::duration_or_never)?,
            timers: timers(table.table("failure_timer")?)?,
            add_headers: preprocess.read("add_headers", |value| value.table()?.values().map(added_header).collect())?,
            remove_headers: preprocess.list("remove_headers", |value| header_name(value, value.text()?))?,
        })
    }

    pub fn replace_schedule(&mut self, schedule: Schedule) {
        let jitter = self.schedule.as_ref().map_or(Jitter::NONE, |(_, jitter)| *jitter);
        self.schedule = Some((schedule, jitter));
    }

    pub fn into_policy(self, name: &Name, shared: &Self) -> Policy {
        let shared = shared.clone();
        let (schedule, jitter) =
            self.schedule.or(shared.schedule).unwrap_or_else(|| (Schedule::built_in(None), Jitter::NONE));
        let usual_expiry = if schedule.max_retries == MaxRetries::Unlimited { Some(DEFAULT_EXPIRY) } else { None };
        // The processor that `[retry]` names as error_processor must not become its own error_processor.
        let error_processor = self.error_processor.or(shared.error_processor.filter(|shared| shared != name));
        Policy {
            name: name.clone(),
            schedule,
            jitter,
            expire_after: self.expire_after.or(shared.expire_after).unwrap_or(usual_expiry),
            warn_after: self.warn_after.or(shared.warn_after).flatten(),
            retry_processor: self.retry_processor.or(shared.retry_processor).unwrap_or_else(|| name.clone()),
            error_processor: error_processor.unwrap_or_else(|| "error".into()),
            timers: Fault::ALL.map(|fault| self.timers[fault as usize].or(shared.timers[fault as usize]).timer(fault)),
            preprocess: Preprocess {
                add_headers: self.add_headers.or(shared.add_headers).unwrap_or_default(),
                remove_headers: self.remove_headers.or(shared.remove_headers).unwrap_or_default(),
            },
        }
    }
}

pub fn processor_name(value: &Value<'_>, processors: &[(Name, bool)], must_send: bool) -> Result<Name> {
    let text = value.text()?;
    let exact = processors.iter().find(|(name, _)| **name == *text);
    match exact.or_else(|| processors.iter().find(|(name, _)| name.eq_ignore_ascii_case(text))) {
        Some((_, false)) if must_send => Err(value.error("it must be a processor of type \"smtp\"")),
        Some((name, _)) => Ok(name.clone()),
        None => {
            let names: Vec<&str> = processors.iter().map(|(name, _)| &**name).collect();
            let advice = match nearest(text, names.iter().copied()) {
                Some(name) => format!("did you mean \"{name}\"?"),
                None => format!("there are: {}", names.join(", ")),
            };
            Err(value.error(format!("no such processor is defined; {advice}")))
        }
    }
}

pub fn schedule_from_argument(
    text: &str,
    max_retries: Option<MaxRetries>,
    warnings: &mut Vec<String>,
) -> Result<Schedule> {
    let parsed = delay_time::parse(text).map_err(|error| ConfigError::in_argument("the delay time", text, error))?;
    warnings.extend(parsed.warnings());
    Schedule::listed(parsed.runs, max_retries, warnings)
        .map_err(|problem| ConfigError::new(format!("bad delay time: {problem}")))
}

fn schedule(table: &Table<'_>, warnings: &mut Vec<String>) -> Result<Schedule> {
    let max_retries = table.one_of(&["max_retries", "maxRetries"])?.map(|value| value.parsed()).transpose()?;
    let Some(value) = table.one_of(&["delay_time", "delayTime", "exponential"])? else {
        return Ok(Schedule::built_in(max_retries));
    };
    if value.key == "exponential" {
        let table = value.table()?.only(BACKOFF_KEYS)?;
        let backoff = WrittenBackoff::read(&table)?.over(Backoff::RQUEUE);
        if backoff.max < backoff.initial {
            return Err(table.error(format!("has a max below its initial: {backoff}")));
        }
        return Ok(Schedule::exponential(backoff, max_retries));
    }
    let mut parsed = delay_time::DelayTime::default();
    for item in value.items() {
        parsed.append(delay_time::parse(item.exact_text()?).map_err(|error| item.syntax_error(error))?);
    }
    warnings.extend(parsed.warnings());
    Schedule::listed(parsed.runs, max_retries, warnings).map_err(|problem| value.error(problem))
}

fn jitter(table: &Table<'_>) -> Result<Jitter> {
    let read = |value: &Value<'_>| match value.text()?.parse::<f64>() {
        Ok(fraction @ 0.0..=1.0) => Ok(Jitter::Fraction(fraction)),
        Ok(_) => Err(value.error("write a fraction from 0 to 1, or a duration such as \"30s\"")),
        Err(_) => value.duration().map(Jitter::Fixed),
    };
    Ok(table.read("jitter", read)?.unwrap_or(Jitter::NONE))
}

fn timers(table: Table<'_>) -> Result<[WrittenBackoff; 4]> {
    let table = table.only(&format!("{BACKOFF_KEYS} network busy setup quota"))?;
    let mut timers = [WrittenBackoff::read(&table)?; 4];
    for (timer, fault) in timers.iter_mut().zip(Fault::ALL) {
        *timer = WrittenBackoff::read(&table.table(fault.as_str())?.only(BACKOFF_KEYS)?)?.or(*timer);
    }
    Ok(timers)
}

pub fn header_name(value: &Value<'_>, name: &str) -> Result<String> {
    if name.is_empty() || !name.bytes().all(is_name_byte) {
        return Err(value.quiet_error(format!("{name:?} is not a header name; leave out spaces and the colon")));
    }
    Ok(name.to_owned())
}

fn added_header(value: Value<'_>) -> Result<(String, String)> {
    let template = value.text()?;
    if template.contains(char::is_control) {
        return Err(value.error("a header's value must be one line"));
    }
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
    let rest = Preprocess::fill(template, 0, "");
    if rest.split('{').skip(1).any(|after| after.split_once('}').is_some_and(|(word, _)| is_word(word))) {
        return Err(value.error(format!("the placeholders are {}", Preprocess::PLACEHOLDERS.join(" and "))));
    }
    Ok((header_name(&value, value.key)?, template.to_owned()))
}
