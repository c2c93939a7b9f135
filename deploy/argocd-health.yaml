# Health checks for Argo CD:
#   kubectl -n argocd patch configmap argocd-cm --type=merge --patch-file deploy/argocd-health.yaml
data:
  resource.customizations.health.kube-nsq.dev_NsqCluster: &health |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready = conditions.Ready
    if ready and status.observedGeneration == obj.metadata.generation then
      -- A missing dependency is not Stalled, since a later step of the same sync may create it.
      local health = "Progressing"
      if ready.status == "True" then
        health = "Healthy"
      elseif conditions.Stalled or ready.reason == "ShardUnavailable" then
        health = "Degraded"
      end
      return {status = health, message = ready.message}
    end
    return {status = "Progressing", message = "the operator has not observed this generation"}
  resource.customizations.health.kube-nsq.dev_Topic: *health
  resource.customizations.health.kube-nsq.dev_Channel: *health
