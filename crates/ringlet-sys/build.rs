//! Refuses a platform that ringlet does not support, before the crates above this one fail on it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    let platform =
        ["OS", "POINTER_WIDTH", "ENDIAN"].map(|key| variable(&format!("CARGO_CFG_TARGET_{key}")));
    if platform != ["linux", "64", "little"] {
        println!(
            "cargo::error=ringlet runs only on 64-bit little-endian Linux, such as x86-64 and \
             AArch64, and this build is for {}. On macOS or Windows, use a Linux container or WSL.",
            variable("TARGET")
        );
    }
}
