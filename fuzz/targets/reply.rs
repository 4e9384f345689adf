//! Whatever a next hop says, it is kept short and printable, and only a 5xx can reject mail.
#![no_main]

use respool::fuzzing::VerdictKind;
use respool::fuzzing::failure::{SmtpError, Step};
use respool::fuzzing::fault_table::{Circumstances, judge};
use respool::fuzzing::reply::parse;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(Some((reply, length))) = parse(input) else { return };
    assert_eq!(parse(&input[..length - 1]), Ok(None));
    let text = reply.to_string();
    assert!(text.len() < 998 && !text.contains(char::is_control));


    for step in [Step::Greeting, Step::Login, Step::Mail, Step::Rcpt, Step::Data, Step::Dot] {
        let kind = judge(&SmtpError::refused(step, reply.clone()), &Default::default(), Circumstances::default()).verdict.kind;
        assert!(kind != VerdictKind::Delivered);
        assert!(kind != VerdictKind::Rejected || (reply.code >= 500 && step >= Step::Mail));
    }
});
