//! How long each retry waits, and how many there are.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::delay_time::Run;
use crate::format::{counted, exact};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxRetries {
    Count(u64),
    Unlimited,
}

impl FromStr for MaxRetries {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            word if word.eq_ignore_ascii_case("unlimited") => Ok(Self::Unlimited),
            number => number.parse().map(Self::Count).map_err(|_| "write a whole number from 0, or \"unlimited\""),
        }
    }
}

/// `initial`, multiplied at each step up to `max`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub initial: Duration,
    pub multiplier: f64,
    pub max: Duration,
}

impl Backoff {
    pub const RQUEUE: Self =
        Self { initial: Duration::from_millis(1500), multiplier: 1.5, max: Duration::from_hours(3) };

    /// The wait at `step`, counted from 1. A float saturates where an integer would overflow.
    pub fn at(&self, step: u64) -> Duration {
        let millis = self.initial.as_millis() as f64 * self.multiplier.powf(step.saturating_sub(1) as f64);
        Duration::from_millis(millis as u64).min(self.max)
    }

    /// The sum of steps `done + 1 ..= last`.
    fn sum(&self, done: u64, last: u64) -> Duration {
        // Only a multiplier next to 1 is still growing after this many steps. Counting the rest
        // at the delay reached by then keeps the cost bounded.
        const EXACT_STEPS: u64 = 1000;
        let mut sum = Duration::ZERO;
        for before in done..last {
            let delay = self.at(before + 1);
            if delay == self.max || self.multiplier == 1.0 || before - done == EXACT_STEPS {
                return sum.saturating_add(times(delay, last - before));
            }
            sum = sum.saturating_add(delay);
        }
        sum
    }
}

impl fmt::Display for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, times {} up to {}", exact(self.initial), self.multiplier, exact(self.max))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Jitter {
    Fraction(f64),
    Fixed(Duration),
}

impl Jitter {
    pub const NONE: Self = Self::Fraction(0.0);

    /// `chance` is uniform in -1..=1.
    pub fn apply(self, delay: Duration, chance: f64) -> Duration {
        let millis = delay.as_millis() as f64;
        let reach = match self {
            Self::Fraction(fraction) => millis * fraction,
            Self::Fixed(reach) => reach.as_millis() as f64,
        };
        Duration::from_millis((millis + reach * chance).max(0.0) as u64)
    }
}

impl fmt::Display for Jitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fraction(fraction) => write!(f, "{}%", (fraction * 1000.0).round() / 10.0),
            Self::Fixed(reach) => f.write_str(&exact(*reach)),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Delays {
    /// Only the last run may have a count of zero. It is the one that further retries repeat.
    Listed(Vec<Run>),
    Exponential(Backoff),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    delays: Delays,
    pub max_retries: MaxRetries,
    /// The operator chose these delays, so no built-in timer may stretch them.
    pub is_written: bool,
}

impl Schedule {
    pub fn built_in(max_retries: Option<MaxRetries>) -> Self {
        let runs = [(1, 1), (2, 5), (4, 15), (6, 60), (28, 240)]
            .map(|(count, minutes)| Run { count, delay: Duration::from_mins(minutes) });
        let max_retries = max_retries.unwrap_or(MaxRetries::Count(count_of(&runs)));
        Self { delays: Delays::Listed(runs.into()), max_retries, is_written: false }
    }

    pub fn exponential(backoff: Backoff, max_retries: Option<MaxRetries>) -> Self {
        let max_retries = max_retries.unwrap_or(MaxRetries::Unlimited);
        Self { delays: Delays::Exponential(backoff), max_retries, is_written: true }
    }

    pub fn listed(
        mut runs: Vec<Run>,
        max_retries: Option<MaxRetries>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, &'static str> {
        let is_blank = runs.is_empty();
        let only_for_repeats = runs.last().copied().filter(|run| run.count == 0);
        runs.retain(|run| run.count > 0);
        let count = count_of(&runs);
        let max_retries = match max_retries {
            None if is_blank => return Err("it has no delays; for no retries write `max_retries = 0`"),
            None => MaxRetries::Count(count),
            Some(MaxRetries::Count(max)) if max < count => {
                warnings.push(format!("max_retries = {max} is raised to {count}, the number of retries in delay_time"));
                MaxRetries::Count(count)
            }
            Some(max) if is_blank && max != MaxRetries::Count(0) => {
                return Err("it has no delay for max_retries to repeat; add one");
            }
            Some(max) => max,
        };
        // James repeats the last delay that is written, whatever its count.
        if let Some(run) = only_for_repeats {
            runs.push(run);
        }
        Ok(Self { delays: Delays::Listed(runs), max_retries, is_written: true })
    }

    /// The same delays, as if `max_retries` had been written with them.
    pub fn with_max(&self, max_retries: MaxRetries, warnings: &mut Vec<String>) -> Result<Self, &'static str> {
        match &self.delays {
            Delays::Listed(runs) if self.is_written => Self::listed(runs.clone(), Some(max_retries), warnings),
            _ => Ok(Self { max_retries, ..self.clone() }),
        }
    }

    /// The wait before retry number `retry`, counted from 1. `None` once retries have run out.
    pub fn delay(&self, retry: u64) -> Option<Duration> {
        if matches!(self.max_retries, MaxRetries::Count(max) if retry > max) {
            return None;
        }
        match &self.delays {
            Delays::Exponential(backoff) => Some(backoff.at(retry)),
            Delays::Listed(runs) => {
                let mut covered = 0;
                for run in runs {
                    covered += u64::from(run.count);
                    if covered >= retry {
                        return Some(run.delay);
                    }
                }
                runs.last().map(|run| run.delay)
            }
        }
    }

    pub fn last_delay(&self) -> Duration {
        match self.max_retries {
            MaxRetries::Count(0) => Duration::ZERO,
            MaxRetries::Count(max) => self.delay(max).unwrap_or_default(),
            MaxRetries::Unlimited => self.delay(u64::MAX).unwrap_or_default(),
        }
    }

    /// The sum of the delays after the first `used`. `None` if retries are unlimited.
    pub fn unused(&self, used: u64) -> Option<Duration> {
        match self.max_retries {
            MaxRetries::Count(max) => Some(self.sum(used, max)),
            MaxRetries::Unlimited => None,
        }
    }

    /// The sum of the delays of retries `done + 1 ..= last`.
    pub fn sum(&self, done: u64, last: u64) -> Duration {
        let runs = match &self.delays {
            Delays::Exponential(backoff) => return backoff.sum(done, last),
            Delays::Listed(runs) => runs,
        };
        let mut sum = Duration::ZERO;
        let mut start = 0;
        for (index, run) in runs.iter().enumerate() {
            let end = if index + 1 == runs.len() { u64::MAX } else { start + u64::from(run.count) };
            sum = sum.saturating_add(times(run.delay, end.min(last).saturating_sub(start.max(done))));
            start = end;
        }
        sum
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delays = match &self.delays {
            Delays::Exponential(backoff) => backoff.to_string(),
            Delays::Listed(runs) => {
                let item = |run: &Run| match run.count {
                    1 => exact(run.delay),
                    count => format!("{count}*{}", exact(run.delay)),
                };
                runs.iter().map(item).collect::<Vec<_>>().join(", ")
            }
        };
        match self.max_retries {
            MaxRetries::Count(0) => f.write_str("no retries"),
            MaxRetries::Count(max) => {
                write!(f, "{delays} ({} over {})", counted(max, "retry"), exact(self.sum(0, max)))
            }
            MaxRetries::Unlimited => write!(f, "{delays} (unlimited retries)"),
        }
    }
}

fn count_of(runs: &[Run]) -> u64 {
    runs.iter().map(|run| u64::from(run.count)).sum()
}

fn times(delay: Duration, count: u64) -> Duration {
    Duration::from_millis(u64::try_from(delay.as_millis().saturating_mul(count.into())).unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::retry::delay_time;

    fn listed(text: &str, max: Option<MaxRetries>) -> Schedule {
        Schedule::listed(delay_time::parse(text).unwrap().runs, max, &mut Vec::new()).unwrap()
    }

    #[test]
    fn the_exponential_defaults_truncate_and_saturate() {
        let delays = [1, 2, 3, 4, 100, u64::MAX].map(|step| Backoff::RQUEUE.at(step).as_millis());
        assert_eq!(delays, [1500, 2250, 3375, 5062, 10_800_000, 10_800_000]);
    }

    #[test]
    fn unused_delays_are_the_sum_of_those_left() {
        let max = Some(MaxRetries::Count(40));
        for schedule in
            [listed("2*7s, 0*1h, 9s", max), Schedule::built_in(max), Schedule::exponential(Backoff::RQUEUE, max)]
        {
            for used in 0..42 {
                let left: Duration = (used + 1..).map_while(|retry| schedule.delay(retry)).sum();
                assert_eq!(schedule.unused(used), Some(left));
            }
        }
    }

    /// The delays, in seconds, that James's parser gives for the same text.
    #[test]
    fn schedules_mean_what_they_mean_in_james() {
        let cases: [(&str, Option<u64>, &[u64]); 9] = [
            ("2*15 minutes, 1 hour", None, &[900, 900, 3600]),
            ("5000, 100000", Some(2), &[5, 100]),
            ("2*7s, 9s", Some(1), &[7, 7, 9]),
            ("2*7s, 9s", Some(5), &[7, 7, 9, 9, 9]),
            ("  02 * 007 SEC ,, ,0*1h,9s", Some(0), &[7, 7, 9]),
            ("0", Some(2), &[0, 0]),
            ("", Some(0), &[]),
            ("1M, 1 Day, 1w", None, &[60, 86_400, 604_800]),
            ("1 month, 1y", None, &[2_629_746, 31_556_952]),
        ];
        for (text, max, seconds) in cases {
            let schedule = listed(text, max.map(MaxRetries::Count));
            let delays: Vec<u64> =
                (1..).map_while(|retry| schedule.delay(retry)).map(|delay| delay.as_secs()).collect();
            assert_eq!(delays, seconds, "{text}");
        }
        for text in ["7s;9s", "2x7s", "2*3*7s", "*7s", "7s*2", "-7s", "1_000", "1 000", "1h30m", "minutes", "3 wk"] {
            assert!(delay_time::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_huge_count_is_not_expanded() {
        let schedule = listed("2000000000*1s, 1h", None);
        assert_eq!(schedule.delay(2_000_000_001), Some(Duration::from_hours(1)));
        assert_eq!(schedule.unused(0), Some(Duration::from_secs(2_000_003_600)));
    }

    #[test]
    fn jitter_reaches_both_ways_but_not_below_zero() {
        let second = Duration::from_secs(1);
        assert_eq!([-1.0, 1.0].map(|chance| Jitter::Fraction(0.25).apply(second, chance).as_millis()), [750, 1250]);
        assert_eq!(Jitter::Fixed(second * 5).apply(second, -1.0), Duration::ZERO);
    }
}
