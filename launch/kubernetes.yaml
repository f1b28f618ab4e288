# distrl k8s --gin_file=ppo_cartpole.gin --image=example.com/distrl:1 --num_collectors=2
apiVersion: v1
kind: ConfigMap
metadata:
  name: ppo-cartpole-config-bfba0d3003
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: config
immutable: true
data:
  config.gin: |
    # distrl config, format 1
    Runtime.connect_timeout = 1800
    Runtime.final_eval_timeout = 600
    Runtime.linger_seconds = 300
    Runtime.learner_threads = 2
    Experiment.algorithm = @PPO()
    Experiment.num_envs = 16
    Experiment.max_env_steps = 100000
    Experiment.eval_period = 10000
    Experiment.save_period = 25000
    PPO.anneal = ['learning_rate', 'clip_range']
    PPO.normalize_observations = 'off'
    Experiment.env = 'CartPole-v1'
    PPO.batch_size = 1024
    PPO.sequence_length = 16
    PPO.minibatches = 4
    PPO.learning_rate = 0.001
    PPO.gamma = 0.995
    PPO.entropy_weight = 0.01
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ppo-cartpole-key
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: key
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: ppo-cartpole-key
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: key
  annotations:
    kubernetes.io/service-account.name: ppo-cartpole-key
type: kubernetes.io/service-account-token
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ppo-cartpole-private
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: network
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: distrl
      app.kubernetes.io/instance: ppo-cartpole
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: distrl
          app.kubernetes.io/instance: ppo-cartpole
    ports:
    - protocol: TCP
      port: 8008
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ppo-cartpole-replay-0
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: replay-0
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: "10Gi"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ppo-cartpole-train
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: train
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: "10Gi"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ppo-cartpole-eval
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: eval
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: "10Gi"
---
apiVersion: v1
kind: Service
metadata:
  name: ppo-cartpole-replay-0
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: replay-0
spec:
  selector:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: replay-0
  ports:
  - name: grpc
    port: 8008
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ppo-cartpole-replay-0
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: replay-0
spec:
  backoffLimit: 10
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: replay-0
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: replay
        image: example.com/distrl:1
        command:
        - distrl-replay
        - --gin_file=/config/config.gin
        - --port=8008
        - --listen=all
        - --root_dir=/data/run
        resources:
          requests:
            cpu: "1"
            memory: "2Gi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        env:
        - name: DISTRL_KEY
          valueFrom:
            secretKeyRef:
              name: ppo-cartpole-key
              key: token
        volumeMounts:
        - name: config
          mountPath: /config
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /data
        terminationMessagePolicy: FallbackToLogsOnError
        ports:
        - name: grpc
          containerPort: 8008
        startupProbe:
          exec:
            command:
            - distrl
            - status
            - --server=127.0.0.1:8008
            - --probe=server
          periodSeconds: 10
          timeoutSeconds: 30
          failureThreshold: 180
        livenessProbe:
          exec:
            command:
            - distrl
            - status
            - --server=127.0.0.1:8008
            - --probe=server
          periodSeconds: 60
          timeoutSeconds: 30
          failureThreshold: 30
      volumes:
      - name: config
        configMap:
          name: ppo-cartpole-config-bfba0d3003
      - name: tmp
        emptyDir: {}
      - name: data
        persistentVolumeClaim:
          claimName: ppo-cartpole-replay-0
      restartPolicy: Never
      initContainers:
      - name: same-learners
        image: example.com/distrl:1
        command:
        - sh
        - "-c"
        - test -s /data/num_learners || echo 1 >/data/num_learners; read began </data/num_learners; test "${began:-1}" = 1
          || { echo "This run began with --num_learners=$began. Apply it with that count, or with a new --name."; exit 2;
          }
        resources:
          requests:
            cpu: "10m"
            memory: "32Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: data
          mountPath: /data
        terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ppo-cartpole-train
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: train
spec:
  backoffLimit: 10
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: train
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: train
        image: example.com/distrl:1
        command:
        - distrl-train
        - --gin_file=/config/config.gin
        - --server=ppo-cartpole-replay-0:8008
        - --root_dir=/data/run
        resources:
          requests:
            cpu: "2"
            memory: "2Gi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        env:
        - name: DISTRL_KEY
          valueFrom:
            secretKeyRef:
              name: ppo-cartpole-key
              key: token
        volumeMounts:
        - name: config
          mountPath: /config
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /data
        terminationMessagePolicy: FallbackToLogsOnError
        startupProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=train >/dev/null
          periodSeconds: 30
          timeoutSeconds: 30
          failureThreshold: 120
        livenessProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=train >/dev/null; test $? -ne 4
          periodSeconds: 60
          timeoutSeconds: 30
          failureThreshold: 5
      volumes:
      - name: config
        configMap:
          name: ppo-cartpole-config-bfba0d3003
      - name: tmp
        emptyDir: {}
      - name: data
        persistentVolumeClaim:
          claimName: ppo-cartpole-train
      restartPolicy: Never
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ppo-cartpole-collect
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: collect
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 10
  podFailurePolicy:
    rules:
    - action: FailIndex
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: collect
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: collect
        image: example.com/distrl:1
        command:
        - distrl-collect
        - --gin_file=/config/config.gin
        - --server=ppo-cartpole-replay-0:8008
        resources:
          requests:
            cpu: "1"
            memory: "1Gi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        env:
        - name: DISTRL_KEY
          valueFrom:
            secretKeyRef:
              name: ppo-cartpole-key
              key: token
        volumeMounts:
        - name: config
          mountPath: /config
          readOnly: true
        - name: tmp
          mountPath: /tmp
        terminationMessagePolicy: FallbackToLogsOnError
        startupProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=collect-$JOB_COMPLETION_INDEX >/dev/null
          periodSeconds: 30
          timeoutSeconds: 30
          failureThreshold: 120
        livenessProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=collect-$JOB_COMPLETION_INDEX >/dev/null; test $?
              -ne 4
          periodSeconds: 60
          timeoutSeconds: 30
          failureThreshold: 5
      volumes:
      - name: config
        configMap:
          name: ppo-cartpole-config-bfba0d3003
      - name: tmp
        emptyDir: {}
      restartPolicy: Never
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ppo-cartpole-eval
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: eval
spec:
  backoffLimit: 10
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: eval
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: eval
        image: example.com/distrl:1
        command:
        - distrl-eval
        - --gin_file=/config/config.gin
        - --server=ppo-cartpole-replay-0:8008
        - --root_dir=/data/run
        resources:
          requests:
            cpu: "1"
            memory: "1Gi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        env:
        - name: DISTRL_KEY
          valueFrom:
            secretKeyRef:
              name: ppo-cartpole-key
              key: token
        volumeMounts:
        - name: config
          mountPath: /config
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /data
        terminationMessagePolicy: FallbackToLogsOnError
        startupProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=eval >/dev/null
          periodSeconds: 30
          timeoutSeconds: 30
          failureThreshold: 120
        livenessProbe:
          exec:
            command:
            - sh
            - "-c"
            - distrl status --server=ppo-cartpole-replay-0:8008 --probe=eval >/dev/null; test $? -ne 4
          periodSeconds: 60
          timeoutSeconds: 30
          failureThreshold: 5
      volumes:
      - name: config
        configMap:
          name: ppo-cartpole-config-bfba0d3003
      - name: tmp
        emptyDir: {}
      - name: data
        persistentVolumeClaim:
          claimName: ppo-cartpole-eval
      restartPolicy: Never
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ppo-cartpole-train-files
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: files
spec:
  replicas: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: distrl
      app.kubernetes.io/instance: ppo-cartpole
      app.kubernetes.io/component: files
      distrl/files-of: train
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: files
        distrl/files-of: train
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: files
        image: example.com/distrl:1
        command:
        - sleep
        - infinity
        resources:
          requests:
            cpu: "10m"
            memory: "32Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: data
          mountPath: /data
          readOnly: true
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: ppo-cartpole-train
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ppo-cartpole-eval-files
  labels:
    app.kubernetes.io/name: distrl
    app.kubernetes.io/instance: ppo-cartpole
    app.kubernetes.io/component: files
spec:
  replicas: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: distrl
      app.kubernetes.io/instance: ppo-cartpole
      app.kubernetes.io/component: files
      distrl/files-of: eval
  template:
    metadata:
      labels:
        app.kubernetes.io/name: distrl
        app.kubernetes.io/instance: ppo-cartpole
        app.kubernetes.io/component: files
        distrl/files-of: eval
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: files
        image: example.com/distrl:1
        command:
        - sleep
        - infinity
        resources:
          requests:
            cpu: "10m"
            memory: "32Mi"
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: data
          mountPath: /data
          readOnly: true
      volumes:
      - name: data
        persistentVolumeClaim:
          claimName: ppo-cartpole-eval
