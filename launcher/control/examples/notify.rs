//! Sends bfrun a notice from inside a rank: `notify failing` or `notify lost PEER`.

use bluefog_control::{Notice, notify};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    notify(match &arguments[..] {
        [kind] if kind == "failing" => Notice::Failing,
        [kind, peer] if kind == "lost" => Notice::LostPeer(peer.parse()?),
        _ => return Err("usage: notify failing | notify lost PEER".into()),
    });
    Ok(())
}
