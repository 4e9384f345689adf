use std::sync::Arc;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::rdata::{CNAME, MX, NS, TLSA, TXT};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::net::UdpSocket;

/// Serves a zone of lines such as `a.test MX 10 mx.test`, `mx.test A 127.0.0.1` or
/// `b.test CNAME a.test`. A type of `SERVFAIL` or `SILENT` makes that name fail, and `NS` gives a referral.
/// The name `*` is any. `TXT` and `TLSA` are known too, and `SIGNED` has the server vouch for a name.
pub struct Nameserver {
    pub port: u16,
    zone: Arc<Mutex<String>>,
}

impl Nameserver {
    pub async fn start(zone: &str) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let server = Self { port: socket.local_addr().unwrap().port(), zone: Arc::new(Mutex::new(zone.into())) };
        let zone = server.zone.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                let response = respond(&zone.lock(), &Message::from_vec(&buffer[..length]).unwrap());
                if let Some(response) = response {
                    socket.send_to(&response.to_vec().unwrap(), peer).await.unwrap();
                }
            }
        });
        server
    }

    pub fn serve(&self, zone: &str) {
        *self.zone.lock() = zone.into();
    }
}

fn respond(zone: &str, request: &Message) -> Option<Message> {
    let query = request.queries[0].clone();
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata.recursion_available = true;
    response.add_query(query.clone());
    let full = |text: &str| Name::from_ascii(format!("{}.", text.trim_end_matches('.'))).unwrap();
    let mut name = Some(query.name().clone());
    while let Some(owner) = name.take() {
        let lines = zone.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let records: Vec<Vec<&str>> =
            lines.filter(|words| words.first().is_some_and(|first| *first == "*" || full(first) == owner)).collect();
        response.metadata.response_code =
            if records.is_empty() { ResponseCode::NXDomain } else { ResponseCode::NoError };
        for words in records {
            let data = match words[1..] {
                ["SILENT"] => return None,
                ["SIGNED"] => {
                    response.metadata.authentic_data = true;
                    continue;
                }
                ["TXT", ..] => RData::TXT(TXT::try_new([words[2..].join(" ").into_bytes()].into_iter()).unwrap()),
                ["TLSA", usage, selector, matching, digits] => {
                    let bytes =
                        (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
                    let [usage, selector, matching] =
                        [usage, selector, matching].map(|field| field.parse::<u8>().unwrap());
                    RData::TLSA(TLSA::new(usage.into(), selector.into(), matching.into(), bytes.collect()))
                }
                ["SERVFAIL"] => {
                    response.metadata.response_code = ResponseCode::ServFail;
                    continue;
                }
                ["NS", host] => {
                    response.add_authority(Record::from_rdata(owner.clone(), 0, RData::NS(NS(full(host)))));
                    continue;
                }
                ["CNAME", target] => RData::CNAME(CNAME(name.insert(full(target)).clone())),
                ["MX", preference, host] => RData::MX(MX::new(preference.parse().unwrap(), full(host))),
                _ => RData::from(words[2].parse::<std::net::IpAddr>().unwrap()),
            };
            if [query.query_type(), RecordType::CNAME].contains(&data.record_type()) {
                response.add_answer(Record::from_rdata(owner.clone(), 0, data));
            }
        }
    }
    Some(response)
}
