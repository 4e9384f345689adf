use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

/// A port that leads to `port` over a long line.
pub async fn far_from(port: u16, round_trip: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let near_port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(async move {
                // TCP's handshake, up to the packet that completes it.
                sleep(round_trip.mul_f32(1.5)).await;
                let Ok(far) = TcpStream::connect(("127.0.0.1", port)).await else { return };
                [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
                tokio::join!(carry(from_near, to_far, round_trip / 2), carry(from_far, to_near, round_trip / 2));
            });
        }
    });
    near_port
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut under_way) = mpsc::channel::<(Instant, Vec<u8>)>(1024);
    let read = async move {
        let mut buffer = vec![0; 65_536];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender.send((Instant::now() + delay, buffer[..count].to_vec())).await;
        }
    };
    let write = async move {
        while let Some((due_at, bytes)) = under_way.recv().await {
            sleep_until(due_at).await;
            let _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}
