//! bfrun
fn main() {}
