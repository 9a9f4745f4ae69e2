//! A hash of a state that is the same for equal states.
//!
//! A hash of the stored bytes would not do, because a hash table has another order in each process.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::{FixedState, FoldHasher};
use serde::ser::{self, Serialize, Serializer};

use crate::error::error;

/// The name and the digest of each field of a struct.
pub(super) type Fields = Vec<(String, u64)>;

pub(super) struct Digest {
    hasher: FoldHasher<'static>,
    /// It is `None` unless this is the digest of the state itself, and the state is a struct.
    fields: Option<Fields>,
    /// The digest of the key of the map entry whose value comes next.
    key: u64,
    /// The sum of the digests of the entries of the map that is under way.
    entries: u64,
}

impl Digest {
    pub fn of(state: &impl Serialize) -> crate::Result<Self> {
        let mut digest = Self::new(Some(Fields::new()));
        let failed = |_| error!(InvalidArgument, "the state cannot be stored");
        state.serialize(&mut digest).map_err(failed)?;
        Ok(digest)
    }

    pub fn whole(&self) -> u64 {
        self.hasher.finish()
    }

    pub fn fields(&self) -> &[(String, u64)] {
        self.fields.as_deref().unwrap_or_default()
    }

    fn new(fields: Option<Fields>) -> Self {
        Self { hasher: FixedState::default().build_hasher(), fields, key: 0, entries: 0 }
    }

    fn of_part(part: &(impl Serialize + ?Sized)) -> Result<u64> {
        let mut digest = Self::new(None);
        part.serialize(&mut digest).map(|()| digest.whole())
    }

    fn add(&mut self, value: impl Hash) -> Result<()> {
        value.hash(&mut self.hasher);
        Ok(())
    }

    /// Starts a value with several parts, whose own fields are not those of the state.
    fn begin(&mut self, value: impl Hash) -> Result<&mut Self> {
        self.fields = None;
        self.add(value).map(|()| self)
    }
}

type Result<T> = std::result::Result<T, fmt::Error>;

/// The methods whose arguments are simply hashed.
macro_rules! hash_arguments {
    ($($method:ident($($name:ident: $type:ty),*);)*) => {$(
        fn $method(self, $($name: $type),*) -> Result<()> {
            self.add(($($name,)*))
        }
    )*};
}

impl Serializer for &mut Digest {
    type Ok = ();
    type Error = fmt::Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    hash_arguments! {
        serialize_bool(value: bool);
        serialize_i8(value: i8);
        serialize_i16(value: i16);
        serialize_i32(value: i32);
        serialize_i64(value: i64);
        serialize_i128(value: i128);
        serialize_u8(value: u8);
        serialize_u16(value: u16);
        serialize_u32(value: u32);
        serialize_u64(value: u64);
        serialize_u128(value: u128);
        serialize_char(value: char);
        serialize_str(value: &str);
        serialize_bytes(value: &[u8]);
        serialize_unit();
        serialize_unit_struct(name: &'static str);
        serialize_unit_variant(name: &'static str, index: u32, variant: &'static str);
    }

    fn serialize_f32(self, value: f32) -> Result<()> {
        self.add(value.to_bits())
    }

    fn serialize_f64(self, value: f64) -> Result<()> {
        self.add(value.to_bits())
    }

    fn serialize_none(self) -> Result<()> {
        self.add(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(self.begin(true)?)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        index: u32,
        _: &str,
        value: &T,
    ) -> Result<()> {
        value.serialize(self.begin(index)?)
    }

    /// To serde a set is a sequence, and only the name of its type tells it from a vector.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<()> {
        let path = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        if path.ends_with("Set") || path.ends_with("::BinaryHeap") {
            return self.collect_map(items.into_iter().map(|item| (item, ())));
        }
        let mut items = items.into_iter();
        let digest = self.begin(items.size_hint().0)?;
        items.try_for_each(|item| item.serialize(&mut *digest))
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self> {
        self.begin(len)
    }

    fn serialize_tuple(self, len: usize) -> Result<Self> {
        self.begin(len)
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Self> {
        self.begin(len)
    }

    fn serialize_tuple_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Self> {
        self.begin(index)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self> {
        self.begin(len)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_struct_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Self> {
        self.begin(index)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The values whose parts are hashed one after the other.
macro_rules! hash_in_order {
    ($($trait:ident::$method:ident($($name:ty)?);)*) => {$(
        impl ser::$trait for &mut Digest {
            type Ok = ();
            type Error = fmt::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<()> {
                value.serialize(&mut **self)
            }

            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )*};
}

hash_in_order! {
    SerializeSeq::serialize_element();
    SerializeTuple::serialize_element();
    SerializeTupleStruct::serialize_field();
    SerializeTupleVariant::serialize_field();
    SerializeStructVariant::serialize_field(&'static str);
}

impl ser::SerializeStruct for &mut Digest {
    type Ok = ();
    type Error = fmt::Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result<()> {
        let Some(fields) = &mut self.fields else { return value.serialize(&mut **self) };
        let digest = Digest::of_part(value)?;
        fields.push((name.to_owned(), digest));
        self.add(digest)
    }

    fn end(self) -> Result<()> {
        Ok(())
    }
}

impl ser::SerializeMap for &mut Digest {
    type Ok = ();
    type Error = fmt::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        Digest::of_part(key).map(|key| self.key = key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.entries = self.entries.wrapping_add(Digest::of_part(&(self.key, value))?);
        Ok(())
    }

    fn end(self) -> Result<()> {
        let entries = std::mem::take(&mut self.entries);
        self.add(entries)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BinaryHeap, HashSet};

    use super::{Digest, Serialize};

    fn digest(state: impl Serialize) -> u64 {
        Digest::of(&state).unwrap().whole()
    }

    #[test]
    fn only_the_order_of_unordered_collections_is_ignored() {
        let set = || HashSet::<u32>::from_iter(0..100);
        assert_eq!(digest(vec![set()]), digest(vec![set()]));
        assert_eq!(digest(BinaryHeap::from([3, 1, 2])), digest(BinaryHeap::from([3, 2, 1])));
        assert_ne!(digest(vec![set(), HashSet::new()]), digest(vec![HashSet::new(), set()]));
        assert_ne!(digest((vec![1], vec![2, 3])), digest((vec![1, 2], vec![3])));
        assert_ne!(
            digest(BTreeMap::from([(1, 2), (3, 4)])),
            digest(BTreeMap::from([(1, 4), (3, 2)]))
        );
        assert_ne!(digest((Some(()), None::<()>)), digest((None::<()>, Some(()))));
    }
}
