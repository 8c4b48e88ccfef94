//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
            /// A type that can be moved but not reduced.
            Opaque {
                /// Bytes in an element.
                size: u32,
                /// Tells one opaque type from another of the same size.
                tag: u16,
            },
        }

        impl DType {
            /// Every type but the opaque ones.
            pub const NAMED: &[Self] = &[$(Self::$variant),*];

            /// Bytes in an element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                    Self::Opaque { size, .. } => size as usize,
                }
            }

            /// The type that torch and NumPy call `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($name),)*
                    &Self::OBJECT => f.write_str("object"),
                    Self::Opaque { size, tag } => write!(f, "{size}-byte opaque type {tag:#06x}"),
                }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    U8 "uint8" 1,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    F8E4M3 "float8_e4m3fn" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F8E8M0 "float8_e8m0fnu" 1,
    BF16 "bfloat16" 2,
    F16 "float16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    Complex32 "complex32" 4,
    Complex64 "complex64" 8,
    Complex128 "complex128" 16,
}

impl DType {
    /// The bytes of a serialised object.
    pub const OBJECT: Self = Self::Opaque { size: 1, tag: 0 };

    /// The type of the real and imaginary parts, if this type is complex.
    pub const fn component(self) -> Option<Self> {
        match self {
            Self::Complex32 => Some(Self::F16),
            Self::Complex64 => Some(Self::F32),
            Self::Complex128 => Some(Self::F64),
            _ => None,
        }
    }

    /// The type that a reduction accumulates in: float32 for narrow floats, else the type itself.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F8E4M3
            | Self::F8E4M3Fnuz
            | Self::F8E5M2
            | Self::F8E5M2Fnuz
            | Self::F8E8M0
            | Self::BF16
            | Self::F16 => Self::F32,
            Self::Complex32 => Self::Complex64,
            other => other,
        }
    }

    /// Whether this is a signed or unsigned integer. `bool` is neither.
    pub const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64)
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.accumulator(), Self::F32 | Self::F64)
    }
}
