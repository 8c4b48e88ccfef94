pub(crate) use ringlet_sys::memory::Region;
