//! Names the library, so that a copy loaded by its path also answers to its bare name.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libbluefog_mpi_plugin.so");
}
