pub(crate) use ringlet_work::Spin;
