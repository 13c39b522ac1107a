//! A TCP proxy on loopback that loses what passes through it.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

pub(crate) enum Fault {
    None,
    /// Closes the connection before the server sees the bytes.
    DropRequest,
    /// Passes them on, and closes the connection in place of the answer.
    DropResponse,
    /// Passes them on, and then stays silent.
    Silence,
    /// Answers with this, and closes the connection.
    Answer(&'static str),
}

pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
}

impl Proxy {
    /// A link that carries this many bytes a second in each direction. Counts those to the server.
    pub(crate) async fn narrow(server: SocketAddr, rate: f64, sent: Arc<AtomicUsize>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let [up, down] = [(); 2].map(|()| Arc::new(Mutex::new(Instant::now())));
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(server).await.unwrap();
                client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                let ((from_client, to_client), (from_server, to_server)) =
                    (client.into_split(), server.into_split());
                tokio::spawn(trickle(
                    from_client,
                    to_server,
                    rate,
                    Arc::clone(&up),
                    Arc::clone(&sent),
                ));
                tokio::spawn(trickle(
                    from_server,
                    to_client,
                    rate,
                    Arc::clone(&down),
                    Arc::default(),
                ));
            }
        });
        Self { address }
    }

    /// `decide` sees each piece that a client sends. The proxy ends with the test's runtime.
    pub(crate) async fn to(
        server: SocketAddr,
        decide: impl Fn(&[u8]) -> Fault + Send + Sync + 'static,
    ) -> Self {
        let (listener, decide) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(decide));
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let decide = Arc::clone(&decide);
                tokio::spawn(async move { relay(client, server, &*decide).await });
            }
        });
        Self { address }
    }
}

async fn trickle(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    rate: f64,
    free_at: Arc<Mutex<Instant>>,
    count: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 65536];
    while let length @ 1.. = from.read(&mut buffer).await? {
        let turn = {
            let mut free_at = free_at.lock().unwrap();
            *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(length as f64 / rate);
            *free_at
        };
        tokio::time::sleep_until(turn.into()).await;
        count.fetch_add(length, SeqCst);
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    decide: impl Fn(&[u8]) -> Fault,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut up, mut down, mut fault) = (vec![0; 65536], vec![0; 65536], Fault::None);
    loop {
        tokio::select! {
            read = client.read(&mut up) => {
                let bytes = &up[..read?];
                if let Fault::None = fault {
                    fault = decide(bytes);
                }
                match fault {
                    _ if bytes.is_empty() => return Ok(()),
                    Fault::DropRequest => return Ok(()),
                    Fault::Answer(text) => return client.write_all(text.as_bytes()).await,
                    _ => server.write_all(bytes).await?,
                }
            }
            read = server.read(&mut down) => match (read?, &fault) {
                (0, _) | (_, Fault::DropResponse) => return Ok(()),
                (_, Fault::Silence) => {}
                (length, _) => client.write_all(&down[..length]).await?,
            },
        }
    }
}
