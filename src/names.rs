// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Stores the public enums by their names, which unlike their order never change.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Counters, EventPolicy, Feature, Features, Model};

macro_rules! by_name {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.to_string())
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(Error::custom)
            }
        }
    )*};
}

by_name!(Counters, EventPolicy, Feature, Model);

impl Serialize for Features {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(self.iter()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Features {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_stored_by_name() {
        let json = r#"["exact","zen5",["cycles","lbr"]]"#;
        let settings: (Counters, Model, Features) = serde_json::from_str(json).unwrap();
        assert_eq!(
            settings.2,
            Features::from_iter([Feature::Cycles, Feature::Lbr])
        );
        assert_eq!(serde_json::to_string(&settings).unwrap(), json);
        assert!(serde_json::from_str::<Model>(r#""zen0""#).is_err());
    }
}
