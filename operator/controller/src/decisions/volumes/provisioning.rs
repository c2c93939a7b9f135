//! Predicts whether a new claim gets a volume, before the old one is deleted.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use nsq_api::Quantity;
use nsq_api::volume_claim::read_storage;

use super::state::find_class;

/// The provisioner of a class whose volumes an administrator creates.
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// Whether a provisioner creates a volume for `claim`.
pub fn has_provisioner(claim: &PersistentVolumeClaim, classes: &[StorageClass]) -> bool {
    find_class(claim, classes).is_some_and(|class| class.provisioner != NO_PROVISIONER)
}

/// Checks that one of `volumes` is free for `claim`, which requests `size`.
pub fn check_free_volumes(
    claim: &PersistentVolumeClaim,
    size: &Quantity,
    volumes: &[PersistentVolume],
) -> Result<(), String> {
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref());
    let class = class.unwrap_or_default();
    let has_volume = volumes.iter().filter_map(|volume| volume.spec.as_ref()).any(|spec| {
        spec.claim_ref.is_none()
            && spec.storage_class_name.as_deref().unwrap_or_default() == class
            && spec.volume_mode.as_deref() != Some("Block")
            && spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOnce")
            && read_storage(spec.capacity.as_ref())
                .is_none_or(|capacity| capacity.to_bytes() >= size.to_bytes())
    });
    has_volume.ok_or_else(|| {
        format!(
            "the StorageClass {class:?} has no provisioner, and no free PersistentVolume of at \
             least {size}; create one"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decisions::parse_yaml;

    fn create_claim() -> PersistentVolumeClaim {
        parse_yaml("{metadata: {}, spec: {storageClassName: a}}")
    }

    #[test]
    fn class_that_is_absent_or_static_has_no_provisioner() {
        for (name, provisioner, expected) in
            [("a", "disk.csi.example", true), ("a", NO_PROVISIONER, false), ("b", "x", false)]
        {
            let class =
                parse_yaml(&format!("{{metadata: {{name: {name}}}, provisioner: {provisioner}}}"));
            assert_eq!(has_provisioner(&create_claim(), &[class]), expected);
        }
    }

    #[test]
    fn free_volume_must_be_large_enough_and_of_the_same_class() {
        for (fields, expected) in [
            ("storageClassName: a, capacity: {storage: 2Gi}", true),
            ("storageClassName: a, capacity: {storage: 1Gi}", false),
            ("storageClassName: b, capacity: {storage: 2Gi}", false),
            ("storageClassName: a, capacity: {storage: 2Gi}, claimRef: {name: other}", false),
            ("storageClassName: a, capacity: {storage: 2Gi}, volumeMode: Block", false),
        ] {
            let volume = parse_yaml(&format!(
                "{{metadata: {{}}, spec: {{accessModes: [ReadWriteOnce], {fields}}}}}"
            ));
            let result =
                check_free_volumes(&create_claim(), &Quantity::from_static("2Gi"), &[volume]);
            assert_eq!(result.is_ok(), expected, "{fields}");
        }
    }
}
