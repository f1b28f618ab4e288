//! A simulator that owns its loop: a corridor, in which action 1 is a step to the right and 0 a step to the left.
//!
//! Its run has `distrl.External(Box(-1, 1, (1,)), Discrete(2))`. Usage: corridor HOST:PORT

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

mod v1 {
    tonic::include_proto!("distrl.v1");
}
use v1::{collector_client::CollectorClient, Field, Hello, Kind, Reply, Request};

const GOAL: i32 = 5;
const MOST_STEPS: u32 = 20;

struct Collector {
    requests: mpsc::Sender<Request>,
    replies: Streaming<Reply>,
}

impl Collector {
    async fn answer(&mut self) -> Result<Reply, Status> {
        loop {
            let reply = self.replies.message().await?.ok_or(Status::unavailable("the stream has ended"))?;
            if !reply.error.is_empty() {
                return Err(Status::invalid_argument(reply.error));
            }
            if reply.waiting.is_empty() {
                return Ok(reply);
            }
            eprintln!("waiting for the collector: {}", reply.waiting);
        }
    }

    async fn act(&mut self, kind: Kind, position: i32, reward: f32) -> Result<i64, Status> {
        let data = (position as f32 / GOAL as f32).to_le_bytes().to_vec();
        let observation = vec![Field { name: "observation".into(), data }];
        let request = Request { kinds: vec![kind.into()], rewards: vec![reward], observation, ..Default::default() };
        let _ = self.requests.send(request).await; // If the stream has ended, reading it says why.
        let reply = self.answer().await?;
        Ok(i64::from_le_bytes(reply.action[0].data[..].try_into().expect("a Discrete action is an int64")))
    }

    async fn play_episode(&mut self) -> Result<(), Status> {
        let (mut position, mut action) = (0, self.act(Kind::Start, 0, 0.0).await?);
        for step in 1..=MOST_STEPS {
            position = (position + if action == 1 { 1 } else { -1 }).max(-GOAL);
            let kind = match (position == GOAL, step == MOST_STEPS) {
                (true, _) => Kind::Terminated,
                (_, true) => Kind::Truncated,
                _ => Kind::Step,
            };
            action = self.act(kind, position, -1.0).await?;
            if kind != Kind::Step {
                break;
            }
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("Usage: corridor HOST:PORT")?;
    let channel = tonic::transport::Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let (requests, queue) = mpsc::channel(1);
    requests.send(Request { hello: Some(Hello::default()), ..Default::default() }).await?;
    let replies = CollectorClient::new(channel).play(ReceiverStream::new(queue)).await?.into_inner();
    let mut collector = Collector { requests, replies };
    collector.answer().await?;
    for episodes in 0.. {
        match collector.play_episode().await {
            Err(status) if status.code() == Code::OutOfRange => {
                println!("{} This client played {episodes} episodes.", status.message());
                break;
            }
            result => result?,
        }
    }
    Ok(())
}
