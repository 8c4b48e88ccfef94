//! No other crate of the product makes system calls of its own.

use std::fs;
use std::path::Path;

#[test]
fn only_this_crate_and_the_cuda_stand_in_depend_on_system_call_libraries() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut users = Vec::new();
    for folder in fs::read_dir(crates).unwrap().map(|entry| entry.unwrap()) {
        let manifest = fs::read_to_string(folder.path().join("Cargo.toml")).unwrap();
        let mut words = manifest.split(|c: char| !c.is_alphanumeric());
        if words.any(|word| ["libc", "nix", "rustix", "socket2"].contains(&word)) {
            users.push(folder.file_name());
        }
    }
    users.retain(|name| name != "ringlet-fake-cuda");
    assert_eq!(users, ["ringlet-sys"]);
}
