//! The MPI link keeps the rules of all links, within a host and over TCP.

use std::process::Command;

use bluefog_links::contract::{RANKS, check};
use bluefog_mpi::{MpiLink, Session};

/// Runs itself again under `mpirun`.
#[test]
fn mpi() {
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        let session = Session::start().unwrap();
        check(&mut MpiLink::open(&session).unwrap(), session.world().rank());
        return session.end();
    }
    for transport in ["--mca btl self,sm", "--mca btl self,tcp --mca btl_tcp_if_include lo"] {
        let output = Command::new("mpirun")
            .args(
                "--allow-run-as-root --oversubscribe --timeout 150 --mca pml ob1 -np 3".split(' '),
            )
            .args(transport.split(' '))
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "mpi"])
            .output()
            .expect("mpirun is on PATH under `make test`");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.matches("1 passed").count() == RANKS, "{text}");
    }
}
