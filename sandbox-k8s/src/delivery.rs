//! Gets the guest into Pods of any image, through immutable ConfigMaps that are named by its hash.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use sandbox_core::{Error, ErrorKind, Result};
use sandbox_guest::Binary;

use crate::cluster::{Cluster, call, unless};
use crate::config::K8sConfig;

/// What one ConfigMap holds.
const PART: usize = 1 << 20;
pub(crate) const KEY: &str = "guest";

#[derive(Debug)]
pub(crate) struct Delivery {
    binary: Binary,
    /// As the node label `kubernetes.io/arch` spells it.
    pub(crate) architecture: &'static str,
    /// The ConfigMaps, in the order in which their contents make the guest.
    pub(crate) parts: Vec<String>,
}

impl Delivery {
    pub(crate) fn choose(config: &K8sConfig) -> Result<Self> {
        let wanted = node_architecture(config.architecture.as_deref().unwrap_or(std::env::consts::ARCH));
        let binary = match &config.guest {
            Some(path) => Binary::from_file(path)?,
            None => {
                let wanted = wanted.clone()?;
                Binary::embedded(wanted).ok_or_else(|| Error::new(ErrorKind::Unsupported, Binary::remedy(wanted)))?
            }
        };
        let architecture = node_architecture(binary.architecture())?;
        if config.architecture.is_some() && wanted? != architecture {
            return Err(Error::invalid(format!("the guest is for {architecture}; make `architecture` agree with it")));
        }
        let name = |index| format!("sandbox-guest-{}-{index}", &binary.digest()[..32]);
        let parts = (0..binary.bytes().len().div_ceil(PART)).map(name).collect();
        Ok(Self { binary, architecture, parts })
    }

    /// Makes the ConfigMaps that are missing. With `verify`, also compares those that exist with the guest.
    pub(crate) async fn ensure(&self, cluster: &Cluster, verify: bool) -> Result<()> {
        let api = cluster.api::<ConfigMap>();
        for (name, bytes) in self.parts.iter().zip(self.binary.bytes().chunks(PART)) {
            let read = "read the guest's ConfigMap";
            if unless(ErrorKind::NotFound, call(read, api.get_metadata(name)).await)?.is_none() {
                let map = ConfigMap {
                    metadata: ObjectMeta {
                        name: Some(name.clone()),
                        labels: Some([(crate::record::ROLE.into(), "guest".into())].into()),
                        ..ObjectMeta::default()
                    },
                    binary_data: Some([(KEY.into(), ByteString(bytes.into()))].into()),
                    immutable: Some(true),
                    data: None,
                };
                let made = call("store the guest in a ConfigMap", api.create(&PostParams::default(), &map)).await;
                if unless(ErrorKind::Conflict, made)?.is_some() {
                    continue;
                }
            }
            if verify && !holds(&call(read, api.get(name)).await?, bytes) {
                let message = format!("the ConfigMap {name} does not hold the guest that its name says; delete it");
                return Err(Error::new(ErrorKind::Corrupt, message));
            }
        }
        Ok(())
    }
}

fn holds(map: &ConfigMap, bytes: &[u8]) -> bool {
    let stored = map.binary_data.as_ref().and_then(|data| data.get(KEY));
    map.immutable == Some(true) && stored.is_some_and(|stored| stored.0 == bytes)
}

fn node_architecture(name: &str) -> Result<&'static str> {
    match name {
        "amd64" | "x86_64" => Ok("amd64"),
        "arm64" | "aarch64" => Ok("arm64"),
        _ => Err(Error::invalid("the guest runs on amd64 and arm64 nodes; set `architecture` to one of them")),
    }
}
