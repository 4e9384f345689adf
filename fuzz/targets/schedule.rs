//! Any text is either a schedule that can be worked with, or an error that points into the text.
#![no_main]

use respool::fuzzing::{MaxRetries, Rate, Schedule, delay_time};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(text.parse::<Rate>().ok().is_none_or(|rate| rate.limit > 0 && !rate.window.is_zero()));
    let runs = match delay_time::parse(text) {
        Ok(parsed) => parsed.runs,
        Err(error) => return assert!(text.get(error.span).is_some()),
    };
    let Ok(schedule) = Schedule::listed(runs, None, &mut Vec::new()) else { return };
    let MaxRetries::Count(count) = schedule.max_retries else { panic!("a list is finite") };
    assert!(schedule.delay(count + 1).is_none() && (count == 0 || schedule.delay(count).is_some()));
    assert!(schedule.unused(0) >= schedule.unused(1) && !schedule.to_string().is_empty());
});
