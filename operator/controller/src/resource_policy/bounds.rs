//! The bounds on a container's request and limit for one resource.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::LimitRangeItem;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as KubernetesQuantity;
use nsq_api::{Quantity, ResourceList, Resources};

/// The requirements for one resource, in millicores or bytes.
#[derive(Default)]
pub struct Bounds {
    min: Option<u64>,
    max: Option<u64>,
    /// The maximum of the limit divided by the request.
    max_ratio: Option<f64>,
    /// The limit that Kubernetes would give a container without one.
    default_limit: Option<u64>,
    is_limit_required: bool,
}

/// CPU or memory.
#[derive(Clone, Copy)]
pub enum ResourceKind {
    Cpu,
    Memory,
}

impl Bounds {
    /// Records that a container without a limit is rejected.
    pub fn require_limit(&mut self) {
        self.is_limit_required = true;
    }

    /// Narrows the bounds to those of `item`.
    pub fn add_limit_range(&mut self, kind: ResourceKind, item: &LimitRangeItem) {
        // A value that does not parse, such as 1Pi, is too large to matter.
        let parse = |values: &Option<BTreeMap<String, KubernetesQuantity>>| {
            values.as_ref()?.get(kind.name())?.0.parse::<Quantity>().ok()
        };
        let get_amount = |values| parse(values).map(|quantity| kind.to_amount(&quantity));
        let ratio = parse(&item.max_limit_request_ratio).map(|ratio| ratio.to_f64());
        self.min = self.min.max(get_amount(&item.min));
        self.max = self.max.into_iter().chain(get_amount(&item.max)).min();
        self.max_ratio = self.max_ratio.into_iter().chain(ratio).reduce(f64::min);
        self.default_limit = self.default_limit.max(get_amount(&item.default));
        self.is_limit_required |= self.max.is_some() || self.max_ratio.is_some();
    }

    /// Returns the limit for a container without one: the namespace's default, or else `fallback` if
    /// a limit is required.
    pub fn select_limit(&self, kind: ResourceKind, fallback: &Quantity) -> Option<Quantity> {
        // Under a ratio, a high default would need a high request.
        let default_limit = self.default_limit.filter(|_| self.max_ratio.is_none());
        (default_limit.map(|limit| kind.format(limit)))
            .or_else(|| self.is_limit_required.then(|| fallback.clone()))
    }

    /// Adjusts each value of `resolved` that is not in `configured`.
    pub fn fit_defaults(
        &self,
        kind: ResourceKind,
        configured: &Resources,
        resolved: &mut Resources,
    ) {
        let [is_default_request, is_default_limit] =
            [&configured.requests, &configured.limits].map(|list| kind.get(list).is_none());
        let [request, mut limit] = [&resolved.requests, &resolved.limits]
            .map(|list| kind.get(list).map(|quantity| kind.to_amount(quantity)));
        let Some(mut request) = request else { return };
        let clamp =
            |amount: u64| amount.max(self.min.unwrap_or(0)).min(self.max.unwrap_or(u64::MAX));
        if is_default_request {
            request = clamp(request).min(limit.filter(|_| !is_default_limit).unwrap_or(u64::MAX));
        }
        if let Some(limit) = &mut limit {
            if is_default_limit {
                *limit = clamp(*limit).max(request);
            }
            match self.max_ratio {
                // A higher request only reserves more, whereas a lower limit restricts the broker.
                Some(ratio) if is_default_request => {
                    request = request.max((*limit as f64 / ratio).ceil() as u64);
                }
                Some(ratio) if is_default_limit => {
                    *limit = (*limit).min((request as f64 * ratio) as u64);
                }
                _ => {}
            }
            kind.set(&mut resolved.limits, *limit);
        }
        kind.set(&mut resolved.requests, request);
    }
}

impl ResourceKind {
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }

    /// Returns this resource's value in `list`.
    pub fn get(self, list: &ResourceList) -> Option<&Quantity> {
        match self {
            Self::Cpu => list.cpu.as_ref(),
            Self::Memory => list.memory.as_ref(),
        }
    }

    /// Keeps the spelling of an unchanged value.
    fn set(self, list: &mut ResourceList, amount: u64) {
        if self.get(list).map(|quantity| self.to_amount(quantity)) != Some(amount) {
            let quantity = Some(self.format(amount));
            match self {
                Self::Cpu => list.cpu = quantity,
                Self::Memory => list.memory = quantity,
            }
        }
    }

    fn to_amount(self, quantity: &Quantity) -> u64 {
        match self {
            Self::Cpu => (quantity.to_f64() * 1000.0).round() as u64,
            Self::Memory => quantity.to_bytes(),
        }
    }

    /// Converts millicores or bytes to a quantity.
    pub fn format(self, amount: u64) -> Quantity {
        const MIB: u64 = 1 << 20;
        let text = match self {
            Self::Cpu => format!("{amount}m"),
            Self::Memory if amount.is_multiple_of(MIB) => format!("{}Mi", amount / MIB),
            Self::Memory => amount.to_string(),
        };
        text.parse().expect("an integer with one of these suffixes is a quantity")
    }
}
