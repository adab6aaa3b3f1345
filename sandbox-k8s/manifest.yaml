# What sandbox-runner needs in the namespace that holds its sandboxes:
#
#   kubectl apply --namespace sandboxes --filename manifest.yaml
#
# Keep nothing else in that namespace. Whoever can create a Job there can mount its Secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox-runner
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-runner
rules:
  # A sandbox is a Job. `patch` lengthens its deadline once it has started.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  # To follow its Pod, and to tell why that did not start or has ended.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list, watch]
  # The stream to the guest. A WebSocket needs `get`, and from Kubernetes 1.35 also `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # The guest itself, in immutable ConfigMaps.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get]
  # Caches and named workspaces. Leave this out if you use neither.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, list, watch, delete]
  # To see that the policy below is still in place. The backend cannot change it.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [sandbox-runner-closed]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-runner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandbox-runner
subjects:
  # For a service that runs in another namespace, name its account and `namespace` here.
  - kind: ServiceAccount
    name: sandbox-runner
---
# No traffic in or out. An allow-list travels over the stream to the guest, so it uses this too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-runner-closed
spec:
  podSelector:
    matchLabels:
      sandbox-runner/network: closed
  policyTypes: [Ingress, Egress]
---
# A sandbox with an open network can call out, but nothing can call it, another sandbox included.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-runner-open
spec:
  podSelector:
    matchLabels:
      sandbox-runner/network: open
  policyTypes: [Ingress]
---
# For the two Pods with which the backend checks that closed Pods are really cut off. It lets the
# closed Pod's call in, so that only that Pod's own policy can stop it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandbox-runner-probe
spec:
  podSelector:
    matchLabels:
      sandbox-runner/network: probe
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              sandbox-runner/role: probe
  egress:
    - to:
        - podSelector:
            matchLabels:
              sandbox-runner/network: probe
