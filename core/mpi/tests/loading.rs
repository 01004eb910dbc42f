//! A program that holds the MPI link starts without Open MPI, and says what is missing if it is chosen.

use std::process::Command;

use bluefog_mpi::Session;

/// Runs itself again with nothing on the loader's path.
#[test]
fn missing_libraries() {
    if std::env::var_os("LD_LIBRARY_PATH").is_none() {
        let error = Session::start().err().expect("the plugin is not installed").to_string();
        return assert!(error.starts_with("cannot load") && error.ends_with("LD_LIBRARY_PATH"));
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again.env_remove("LD_LIBRARY_PATH").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}
