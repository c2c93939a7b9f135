//! The first phase of a handover, in which a shard waits for FINs and accepts writes.

use super::*;

#[tokio::test(start_paused = true)]
async fn handover_with_a_slow_consumer_causes_no_duplicate_or_publish_pause() {
    for (home, has_other_shard) in [(Some(0), true), (None, true), (None, false)] {
        let ((network, hubs), directory) =
            (Network::start_hubs(Acks::Hub, home), Directory::in_memory());
        open_shard(&hubs[0], 0, 1, &directory).await;
        if has_other_shard {
            open_shard(&hubs[1], 1, 1, &Directory::in_memory()).await;
        }
        let sidecar = network.start_sidecar();
        sleep(LINK_DELAY).await;
        let consume =
            Client::connect(&sidecar).await.consume_with_delay(Duration::from_millis(300));
        let mut client = Client::connect(&sidecar).await;
        let publish = async {
            for number in 0..100 {
                sleep(Duration::from_millis(100)).await;
                let start_time = Instant::now();
                assert_eq!(client.publish(number).await, "OK");
                assert!(start_time.elapsed() < MAX_PAUSE, "{number}: {:?}", start_time.elapsed());
            }
        };
        let hand_over = async {
            sleep(Duration::from_millis(2050)).await;
            let start_time = Instant::now();
            hubs[0].drain_shard(0).await;
            // 10 messages in flight take 3 s.
            assert!((1..4).contains(&start_time.elapsed().as_secs()), "{:?}", start_time.elapsed());
            open_shard(&hubs[1], 0, 2, &directory).await;
        };
        let (mut numbers, ..) = tokio::join!(consume, publish, hand_over);
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..100), "{home:?}, {has_other_shard}");
    }
}

#[tokio::test(start_paused = true)]
async fn unanswered_message_delays_a_handover_up_to_the_timeout_and_only_with_a_quorum() {
    for (state, expected) in
        [(GateState::Committing, Hub::MAX_FIN_TIMEOUT), (GateState::NoQuorum, Duration::ZERO)]
    {
        let ((_, hubs), directory) = (Network::start_hubs(Acks::Hub, None), Directory::in_memory());
        let gate = open_shard(&hubs[0], 0, 1, &directory).await;
        let mut client = Client::connect(hubs[0].host()).await;
        assert_eq!(client.publish(7).await, "OK");
        client.receive_message().await;
        gate.0.send_replace(state);
        let start_time = Instant::now();
        let commit = async {
            sleep(Duration::from_millis(100)).await;
            gate.0.send_replace(GateState::Committing);
        };
        tokio::join!(hubs[0].drain_shard(0), commit);
        assert_eq!(start_time.elapsed().as_secs(), expected.as_secs());
        open_shard(&hubs[1], 0, 2, &directory).await;
        assert_eq!(Client::connect(hubs[1].host()).await.consume().await, [7]);
    }
}

#[tokio::test(start_paused = true)]
async fn local_broker_of_a_hub_forwards_slow_fins_before_it_ends() {
    let (_, hubs) = Network::start_hubs(Acks::Hub, None);
    open_shard(&hubs[1], 1, 1, &Directory::in_memory()).await;
    sleep(LINK_DELAY).await;
    assert_eq!(Client::connect(hubs[1].host()).await.publish(7).await, "OK");
    let consumer = Client::connect(hubs[0].host()).await;
    tokio::spawn(consumer.consume_with_delay(Duration::from_secs(3)));
    sleep(Duration::from_millis(100)).await;
    hubs[0].host().shut_down().await.unwrap();
    assert_eq!(hubs[1].front().topics().count_unfinished(), 0);
}
