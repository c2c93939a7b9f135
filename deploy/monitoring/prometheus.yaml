# For a Prometheus without the Prometheus operator. Its account must list and watch pods.
# Pods are found by their labels and port names, so an app's own annotations stay its own.
scrape_configs:
  - job_name: kube-nsq
    # With the default of 1m, Grafana's shortest $__rate_interval has too few samples for a rate.
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      # Our own pods, and any pod with a sidecar.
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_label_kube_nsq_dev_cluster
          - __meta_kubernetes_pod_container_port_name
        regex: kube-nsq;;(nsq-http|nsq-lookup|health)|.*;.+;nsq-http
        action: keep
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Running
        action: keep
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
        target_label: component
      - source_labels: [__meta_kubernetes_pod_label_kube_nsq_dev_cluster]
        regex: .+
        target_label: component
        replacement: sidecar
      - source_labels:
          - __meta_kubernetes_pod_label_kube_nsq_dev_owner_namespace
          - __meta_kubernetes_pod_label_kube_nsq_dev_owner
        separator: /
        regex: (.+/.+)
        target_label: nsq_cluster
      - source_labels:
          - __meta_kubernetes_pod_label_kube_nsq_dev_cluster_namespace
          - __meta_kubernetes_pod_label_kube_nsq_dev_cluster
        separator: /
        regex: (.+/.+)
        target_label: nsq_cluster
