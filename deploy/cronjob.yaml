# Requires the image in your registry, and a volume claim `mrhmm-geo` that contains job.toml.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mrhmm-geo
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 79200  # 22 hours, so that a hung run does not block the next
      backoffLimit: 3  # a retry runs only the remaining tiles
      podFailurePolicy:
        rules:
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob  # exit status 2 is invalid input, which a retry cannot fix
            onExitCodes: {operator: In, values: [2]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: job
              image: mrhmm-geo:0.2.0
              command: [mrhmm-geo, run, /data/job.toml]
              resources:
                requests: {cpu: "4", memory: 4Gi}
                limits: {cpu: "4", memory: 4Gi}  # the job starts one thread per CPU
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts: [{name: data, mountPath: /data}]
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: mrhmm-geo}
