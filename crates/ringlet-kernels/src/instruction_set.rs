//! Which vector instructions this CPU has.

use std::sync::LazyLock;

/// Vector instructions that this CPU is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// Evaluates `$body` with `$vector` as the [`crate::vector::Vector`] of an instruction set.
macro_rules! with_vector {
    ($instructions:expr, $vector:ident => $body:expr) => {{
        use $crate::instruction_set::Level;
        match $instructions.level() {
            Level::Baseline => {
                type $vector = $crate::vector::Portable<4>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => {
                type $vector = $crate::vector::Avx2;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                type $vector = $crate::vector::Avx512;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Level::Neon => {
                type $vector = $crate::vector::Neon;
                $body
            }
        }
    }};
}
pub(crate) use with_vector;

impl InstructionSet {
    /// Every set that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        let avx2 = has!("avx2") && has!("f16c");
        let levels = [
            (Level::Baseline, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, avx2),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq")),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ];
        levels.into_iter().filter_map(|(level, present)| present.then_some(Self(level)))
    }

    /// The fastest set that this CPU has.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            InstructionSet::available().last().unwrap_or(InstructionSet(Level::Baseline))
        });
        *BEST
    }

    /// "avx512", "avx2", "neon" or "baseline".
    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    pub(crate) fn level(self) -> Level {
        self.0
    }
}
