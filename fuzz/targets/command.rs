//! Whatever a client writes, what we take from it is safe to write to the next hop.
#![no_main]

use respool::fuzzing::Address;
use respool::fuzzing::command::{Command, parse, xtext};

libfuzzer_sys::fuzz_target!(|line: &str| {
    let Ok(Command::Mail(path) | Command::Rcpt(path)) = parse(line) else { return };
    for decoded in path.parameters.iter().filter_map(|(_, value)| xtext((*value)?)) {
        assert!(!decoded.contains(char::is_control));
    }
    let Some(address) = Address::parse(path.address, "relay.test") else { return };
    for address in [Some(&address), address.to_ascii().as_deref()].into_iter().flatten() {
        assert!(!address.as_str().contains(char::is_control));
        let onward = format!("RCPT TO:<{address}>");
        let Ok(Command::Rcpt(again)) = parse(&onward) else { panic!("{onward}") };
        assert_eq!((again.address, again.parameters.len()), (address.as_str(), 0));
    }
});
