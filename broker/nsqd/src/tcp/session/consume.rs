//! Message delivery, and the commands that follow SUB: RDY, FIN, REQ, TOUCH and CLS.

use std::task::{Poll, Waker};
use std::time::Duration;

use nsq_peer::{Outcome, Settlement};
use nsq_protocol::{Command, Error, ErrorCode, MessageId, frame};

use super::Session;
use crate::clock::to_nanos;
use crate::services::ClientState;
use crate::services::Subscription;

impl Session {
    /// Fills `buffer` with the messages that are ready for this consumer.
    pub(super) fn take_messages(&mut self, waker: &Waker, buffer: &mut Vec<u8>) {
        if let Some(subscription) = &self.subscription {
            let poll_result = subscription
                .with_topic(|topic, key, now| topic.poll_output(key, buffer, waker, now));
            self.is_subscription_cancelled = matches!(poll_result, None | Some(Poll::Ready(None)));
        }
    }

    /// Executes a command that follows SUB. FIN and REQ are only queued.
    #[inline]
    pub(super) fn execute_consumer_command(&mut self, command: Command) -> Result<(), Error> {
        match command {
            Command::Fin(id) => self.queue_settlement(id, Outcome::Finished),
            Command::Req { id, delay_ms } => {
                let delay = to_nanos(
                    Duration::from_millis(delay_ms).min(self.broker.options().max_req_timeout),
                );
                self.queue_settlement(id, Outcome::Requeued { delay });
            }
            command => return self.execute_unbatched_command(command),
        }
        Ok(())
    }

    /// Queues a FIN or REQ, merged with the previous one if their ids are consecutive.
    // It runs for every FIN, and inlining makes `outcome` a constant there.
    #[inline(always)]
    fn queue_settlement(&mut self, id: &[u8; 16], outcome: Outcome) {
        if let Some(MessageId(first_id)) = MessageId::from_hex(id) {
            Settlement { first_id, count: 1, outcome }.append_to(&mut self.settlements);
        } else {
            self.apply_settlements();
            encode_not_in_flight_error(&mut self.responses, get_error_code(outcome), id);
        }
    }

    /// Applies the queued FINs and REQs to the channel.
    pub(super) fn apply_settlements(&mut self) {
        if let Some(subscription) =
            self.subscription.as_ref().filter(|_| !self.settlements.is_empty())
        {
            let report_unknown_id = |id, settlement: &Settlement| {
                encode_not_in_flight_error(
                    &mut self.responses,
                    get_error_code(settlement.outcome),
                    &MessageId(id).to_hex(),
                );
            };
            subscription.with_topic(|topic, key, now| {
                topic.settle_deliveries(key, &self.settlements, now, report_unknown_id)
            });
            self.settlements.clear();
        }
    }

    /// Executes a consumer command other than FIN and REQ.
    fn execute_unbatched_command(&mut self, command: Command) -> Result<(), Error> {
        // RDY and CLS are applied before the queued FINs, so that those do not trigger deliveries
        // beyond a lowered RDY count.
        if !matches!(command, Command::Rdy(_) | Command::Cls) {
            self.apply_settlements();
        }
        match (command, self.state) {
            (Command::Nop, _) | (Command::Rdy(_), ClientState::Closing) => Ok(()),
            (Command::Rdy(count), ClientState::Subscribed) => self.set_ready(count),
            (Command::Touch(id), _) => {
                self.touch_message(id);
                Ok(())
            }
            (Command::Cls, ClientState::Subscribed) => self.start_closing(),
            (_, ClientState::Closing) => {
                Err(ErrorCode::Invalid.with_cause("this command is not valid after CLS"))
            }
            _ => Err(ErrorCode::Invalid.with_cause("this command is not valid after SUB")),
        }
    }

    /// Executes RDY.
    fn set_ready(&mut self, count: u64) -> Result<(), Error> {
        let limit = self.broker.options().max_rdy_count;
        if count > limit.into() {
            return Err(ErrorCode::Invalid
                .with_cause(format!("RDY count {count} exceeds the maximum of {limit}")));
        }
        if let Some(subscription) = &self.subscription {
            subscription.with_topic(|topic, key, now| topic.set_ready_count(key, count, now));
        }
        Ok(())
    }

    /// Executes TOUCH, which resets a message's timeout.
    fn touch_message(&mut self, hex_id: &[u8; 16]) {
        let limit = to_nanos(self.broker.options().max_msg_timeout);
        let touch = |(subscription, MessageId(id)): (&Subscription, _)| {
            subscription.with_topic(|topic, key, now| topic.touch(key, id, limit, now))
        };
        if self.subscription.as_ref().zip(MessageId::from_hex(hex_id)).and_then(touch) != Some(true)
        {
            encode_not_in_flight_error(&mut self.responses, ErrorCode::TouchFailed, hex_id);
        }
    }

    /// Executes CLS, which stops new deliveries.
    fn start_closing(&mut self) -> Result<(), Error> {
        self.set_ready(0)?;
        self.apply_settlements();
        // Clients stop reading at CLOSE_WAIT, so send the remaining messages first.
        let mut messages = Vec::new();
        self.take_messages(Waker::noop(), &mut messages);
        self.responses.append(&mut messages);
        self.transition_to(ClientState::Closing, frame::CLOSE_WAIT);
        Ok(())
    }
}

/// Returns the error code of the command that requested `outcome`.
fn get_error_code(outcome: Outcome) -> ErrorCode {
    if outcome == Outcome::Finished { ErrorCode::FinFailed } else { ErrorCode::ReqFailed }
}

/// Encodes the non-fatal error for a message `id` that this connection does not hold.
#[cold]
fn encode_not_in_flight_error(responses: &mut Vec<u8>, code: ErrorCode, id: &[u8; 16]) {
    frame::encode_error(
        responses,
        &code.with_cause(format!("{} is not in flight on this connection", id.escape_ascii())),
    );
}
