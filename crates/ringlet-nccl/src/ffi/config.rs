//! What a user may choose of a communicator.

use std::ffi::CString;
use std::ptr;

use ringlet_work::{Error, Result};

use super::raw;

/// The release whose layout [`raw::ncclConfig_t`] has.
const LAYOUT_VERSION: u32 = 22700;

/// The fields of `ncclConfig_t`. NCCL chooses for those that are absent.
///
/// `splitShare` is not among them: with it, aborting one group would end another's kernels unseen.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "NCCL's guide describes them")]
pub struct Config {
    pub blocking: bool,
    pub cga_cluster_size: Option<i32>,
    pub min_ctas: Option<i32>,
    pub max_ctas: Option<i32>,
    pub net_name: Option<CString>,
    pub traffic_class: Option<i32>,
    pub comm_name: Option<CString>,
    pub collnet_enable: Option<i32>,
    pub cta_policy: Option<i32>,
    pub nvls_ctas: Option<i32>,
}

impl Config {
    /// Refuses what NCCL would. When a split does so, it leaves its parent with pointers to freed
    /// memory, which an abort then writes to.
    pub fn check(&self) -> Result<()> {
        let fields = [
            ("cga_cluster_size", self.cga_cluster_size, 0, None),
            ("max_ctas", self.max_ctas, 1, None),
            ("min_ctas", self.min_ctas, 1, self.max_ctas),
            ("collnet_enable", self.collnet_enable, 0, Some(1)),
            ("cta_policy", self.cta_policy, 0, Some(2)),
            ("nvls_ctas", self.nvls_ctas, 1, None),
        ];
        for (name, value, least, most) in fields {
            if let Some(value) = value.filter(|it| !(least..=most.unwrap_or(i32::MAX)).contains(it))
            {
                let range = most.map_or("up".to_owned(), |most| format!("to {most}"));
                return Err(Error::Value(format!(
                    "in `pg_options`, `config.{name}` is {value}, but must be from {least} {range}"
                )));
            }
        }
        Ok(())
    }

    /// Whether NCCL's calls will block. Its variable overrides the field.
    pub(crate) fn is_blocking(&self) -> bool {
        std::env::var("NCCL_COMM_BLOCKING").map_or(self.blocking, |text| text.trim() == "1")
    }

    /// It points into `self`, and NCCL keeps those pointers.
    pub(super) fn raw(&self) -> raw::ncclConfig_t {
        let number = |value: Option<i32>| value.unwrap_or(raw::NCCL_CONFIG_UNDEF_INT);
        let text = |value: &Option<CString>| value.as_ref().map_or(ptr::null(), |it| it.as_ptr());
        raw::ncclConfig_t {
            size: size_of::<raw::ncclConfig_t>(),
            magic: raw::NCCL_API_MAGIC,
            version: LAYOUT_VERSION,
            blocking: self.blocking.into(),
            cgaClusterSize: number(self.cga_cluster_size),
            minCTAs: number(self.min_ctas),
            // NCCL 2.30 and older take an unset maximum for less than any minimum. They cap this one.
            maxCTAs: number(self.max_ctas.or(self.min_ctas.and(Some(i32::MAX)))),
            netName: text(&self.net_name),
            splitShare: 0,
            trafficClass: number(self.traffic_class),
            commName: text(&self.comm_name),
            collnetEnable: number(self.collnet_enable),
            CTAPolicy: number(self.cta_policy),
            shrinkShare: 0,
            nvlsCTAs: number(self.nvls_ctas),
        }
    }
}
