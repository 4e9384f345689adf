use super::*;
use crate::config::Config;
use crate::mail::Reply;
use crate::retry::SmtpStep;

/// One gateway, and the time.
struct Gateway {
    replies: UnknownReplies,
    config: Config,
    now: Timestamp,
}

const PAIR: Pair = Pair(1);
const OTHER_PAIR: Pair = Pair(2);

fn signature(step: SmtpStep, text: &str) -> ReplySignature {
    ReplySignature::of(step, &Reply { code: text[..3].parse().unwrap(), lines: vec![text[4..].into()] })
}

impl Gateway {
    fn new() -> Self {
        Self { replies: UnknownReplies::default(), config: Config::from_text("").unwrap(), now: Timestamp::MIN }
    }

    fn offer(&mut self, id: &QueueId, answers: Vec<Answer<'_>>) -> Vec<Option<Kept>> {
        self.now = self.now + Duration::from_secs(1);
        self.replies.judge(
            &Offer { id, queued_at: Timestamp::MIN, began_at: self.now, answers },
            &self.config.outbound.policy,
            self.now,
        )
    }

    fn answer(&mut self, pair: Pair, kept: Option<&Kept>, kind: AnswerKind<'_>) -> Option<Kept> {
        self.offer(&QueueId::new(self.now), vec![Answer { pair, kept, kind }]).remove(0)
    }

    fn refuse(&mut self, step: SmtpStep, kept: Option<&Kept>) -> Option<Kept> {
        self.answer(PAIR, kept, AnswerKind::Unknown { signature: &signature(step, "554 5.7.1 no"), text: "no" })
    }

    /// How many of so many new messages bounce.
    fn bounces(&mut self, step: SmtpStep, messages: usize) -> usize {
        (0..messages).filter(|_| self.refuse(step, None).is_none()).count()
    }

    fn only_reply(&mut self) -> &mut UnknownReply {
        self.replies.0.values_mut().next().unwrap()
    }

    fn release(&mut self, under_way: usize) -> Option<Release> {
        let policy = self.config.outbound.policy.clone();
        let now = self.now;
        self.only_reply().next_release(under_way, &policy, now)
    }
}

#[test]
fn five_bounce_in_a_row_however_slowly_they_come() {
    let mut gateway = Gateway::new();
    let mut bounced = 0;
    for _ in 0..20 {
        bounced += gateway.bounces(SmtpStep::Dot, 1);
        gateway.now = gateway.now + Duration::from_hours(1);
    }
    assert_eq!(bounced, 5);
}

#[test]
fn five_bounce_in_ten_minutes_whatever_is_delivered_between_them() {
    let mut gateway = Gateway::new();
    assert_eq!(gateway.bounces(SmtpStep::Dot, 8), 5);
    gateway.answer(PAIR, None, AnswerKind::Delivered);
    assert_eq!(gateway.bounces(SmtpStep::Dot, 8), 0);

    gateway.now = gateway.now + WINDOW;

    assert_eq!(gateway.bounces(SmtpStep::Dot, 8), 5);
}

#[test]
fn replies_are_the_same_by_step_code_and_status_and_not_by_their_words() {
    let at_dot = |text: &str| signature(SmtpStep::Dot, text);
    assert_eq!(at_dot("554 5.7.1 id 17 is blocked"), at_dot("554 5.7.1 go away"));
    for other in [at_dot("550 5.7.1 no"), at_dot("554 5.7.2 no"), signature(SmtpStep::Data, "554 5.7.1 no")] {
        assert_ne!(other, at_dot("554 5.7.1 no"));
    }
}

#[test]
fn a_message_counts_once() {
    let mut gateway = Gateway::new();
    let id = QueueId::new(gateway.now);
    let signature = signature(SmtpStep::Rcpt, "554 5.7.1 no");
    for _ in 0..3 {
        let refused =
            || Answer { pair: PAIR, kept: None, kind: AnswerKind::Unknown { signature: &signature, text: "" } };
        assert_eq!(gateway.offer(&id, (0..4).map(|_| refused()).collect()), [None, None, None, None]);
    }
    assert_eq!(gateway.bounces(SmtpStep::Rcpt, 8), 4);
}

#[test]
fn one_probe_goes_on_the_busy_timer_and_a_refusal_does_not_bounce_it() {
    let mut gateway = Gateway::new();
    gateway.bounces(SmtpStep::Mail, 5);
    let kept = gateway.refuse(SmtpStep::Mail, None).unwrap();
    assert_eq!(gateway.release(0), None);

    for seconds in [30, 60, 120] {
        assert_eq!(gateway.only_reply().next_probe_at(), Some(gateway.now + Duration::from_secs(seconds)));
        gateway.now = gateway.now + Duration::from_secs(seconds);
        assert_eq!(gateway.release(0).unwrap().messages, 1);
    }
    gateway.answer(PAIR, None, AnswerKind::Delivered);
    gateway.now = gateway.now + WINDOW;
    assert_eq!(gateway.refuse(SmtpStep::Mail, Some(&kept)), Some(kept));
}

#[test]
fn kept_mail_follows_a_probe_until_five_in_a_row_are_refused() {
    let mut gateway = Gateway::new();
    gateway.bounces(SmtpStep::Dot, 5);
    let kept = gateway.refuse(SmtpStep::Dot, None).unwrap();

    gateway.answer(PAIR, Some(&kept), AnswerKind::Delivered);
    assert_eq!(gateway.release(0).unwrap().messages, 6);
    for left in [4, 3, 2, 1] {
        gateway.refuse(SmtpStep::Dot, Some(&kept));
        assert_eq!(gateway.release(0).unwrap().messages, left);
    }
    gateway.refuse(SmtpStep::Dot, Some(&kept));

    assert_eq!(gateway.release(0), None);
}

#[test]
fn a_recipient_of_the_same_sender_and_domain_proves_a_reply_to_be_about_mailboxes() {
    let mut gateway = Gateway::new();
    gateway.bounces(SmtpStep::Rcpt, 5);
    let kept = gateway.refuse(SmtpStep::Rcpt, None).unwrap();
    gateway.answer(OTHER_PAIR, None, AnswerKind::Delivered);
    assert_eq!(gateway.release(0), None);

    gateway.answer(PAIR, None, AnswerKind::Delivered);

    assert_eq!(gateway.release(0).unwrap().pair, Some(PAIR));
    assert_eq!(gateway.refuse(SmtpStep::Rcpt, Some(&kept)), None);
    assert_eq!(gateway.bounces(SmtpStep::Rcpt, 8), 5);
}

#[test]
fn a_kept_message_that_gets_through_shows_that_a_block_was_lifted() {
    let mut gateway = Gateway::new();
    gateway.bounces(SmtpStep::Rcpt, 5);
    let kept = gateway.refuse(SmtpStep::Rcpt, None).unwrap();
    gateway.answer(PAIR, None, AnswerKind::Delivered);

    gateway.answer(PAIR, Some(&kept), AnswerKind::Delivered);

    assert_eq!(gateway.refuse(SmtpStep::Rcpt, Some(&kept)), Some(kept));
}

#[test]
fn endless_new_statuses_share_one_count() {
    let mut gateway = Gateway::new();
    for number in 0..100 {
        let signature = signature(SmtpStep::Dot, &format!("554 5.7.{number} no"));
        gateway.answer(PAIR, None, AnswerKind::Unknown { signature: &signature, text: "" });
    }
    assert_eq!(gateway.replies.0.len(), MAX_REPLIES + 1);
}
