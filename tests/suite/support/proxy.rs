//! A TCP proxy on loopback that loses what passes through it.

use std::{net::SocketAddr, sync::Arc};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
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
