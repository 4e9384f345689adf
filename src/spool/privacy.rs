//! A bounce names only the addresses that its reader wrote. Where an alias or a rule leads is nobody else's business.

use std::collections::HashSet;

use crate::mail::{Address, Recipient, status_in};
use crate::queue::Notice;

/// One notice for each address that the sender wrote.
pub fn as_written(notices: &[&Notice]) -> Vec<Notice> {
    let mut all = Vec::new();
    for notice in notices {
        for original in notice.recipient.named_as() {
            all.push(original.map_or_else(|| (*notice).clone(), |original| in_name_of(original, notice)));
        }
    }
    let mut named = HashSet::new();
    all.retain(|notice| named.insert(notice.recipient.address.to_string()));
    all
}

fn in_name_of(original: &str, notice: &Notice) -> Notice {
    let Recipient { address: private, originals, orcpt, .. } = &notice.recipient;
    // The stored ORCPT is that of the first original.
    let orcpt = if originals.first().is_some_and(|first| first == original) { orcpt.clone() } else { None };
    Notice {
        recipient: Recipient { orcpt, ..Recipient::plain(Address::stored(original.to_owned())) },
        remote: None,
        reply: notice.reply.as_deref().and_then(|reply| without_address(reply, private)),
        ..notice.clone()
    }
}

fn without_address(reply: &str, private: &Address) -> Option<String> {
    let is_hops_reply = reply.split(' ').next().is_some_and(|code| code.parse::<u16>().is_ok());
    if !is_hops_reply {
        // Our own errors name the hosts that were tried.
        return status_in(reply).map(str::to_owned);
    }
    let name = private.plain_name();
    let domain = private.domain().to_lowercase();
    let gives_it_away = |word: &str| {
        let word = word.to_lowercase();
        word.contains('@') || word.contains(&domain) || word.trim_matches(|c: char| !c.is_alphanumeric()) == name
    };
    Some(reply.split(' ').filter(|word| !gives_it_away(word)).collect::<Vec<_>>().join(" "))
}
