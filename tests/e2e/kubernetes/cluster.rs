//! One node of real Kubernetes, without a scheduler or a proxy.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use runxc_tests::{Containerd, Run, Running, json, prepared, sh, unique_name};

/// The emulated machine takes minutes to start these programs.
const PATIENCE: Duration = Duration::from_secs(1200);
const TOKEN: &str = "test";

/// The fields are dropped in this order.
pub struct Cluster {
    programs: Vec<(&'static str, Running)>,
    pub node: Containerd,
    cgroup: TopCgroup,
}

struct TopCgroup(String);

impl Drop for TopCgroup {
    fn drop(&mut self) {
        let mut remove = sh("find /sys/fs/cgroup/$1 -depth -type d -exec rmdir {} +");
        let _ = remove.arg(&self.0).run();
    }
}

impl Cluster {
    pub fn start() -> Self {
        let mut this = Self {
            programs: Vec::new(),
            node: Containerd::start(),
            cgroup: TopCgroup(unique_name()),
        };
        this.write_settings();
        this.launch("etcd", "--data-dir=etcd --unsafe-no-fsync");
        this.launch(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 \
             --advertise-address=192.0.2.1 --endpoint-reconciler-type=none \
             --tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens \
             --service-account-key-file=cert --service-account-signing-key-file=key \
             --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24 \
             --kubelet-preferred-address-types=InternalIP --enable-priority-and-fairness=false \
             --disable-admission-plugins=ServiceAccount,TaintNodesByCondition --watch-cache=false",
        );
        this.wait_for("the API server", &["get", "--raw=/readyz"], "ok");
        this.launch(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
             --controllers=deployment,replicaset,garbagecollector",
        );
        let options = format!(
            "--kubeconfig=kubeconfig --config=kubelet.json --root-dir={0} --cert-dir={0} \
             --hostname-override=node --node-ip=192.0.2.1",
            this.node.path("kubelet").display()
        );
        this.launch("kubelet", &options);
        this.wait_for("the node", &["get", "nodes"], " Ready");
        this
    }

    fn write_settings(&self) {
        let node = &self.node;
        sh(
            r#"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
                -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert
            echo "$1,admin,1,system:masters" >tokens
            # The kubelet insists on every controller.
            sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
            mkdir /sys/fs/cgroup/$2
            printf '%s\n' 'link add own type bridge' 'address add 192.0.2.1/24 dev own' \
                'link set own up' | ip -netns "$3" -batch -"#,
        )
        .args([TOKEN, &self.cgroup.0, node.network.name()])
        .current_dir(node.dir())
        .run()
        .ok();
        let cluster = json!({"server": "https://127.0.0.1:6443", "certificate-authority": "cert"});
        let access = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": format!("unix://{}", node.path("socket").display()),
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": "cert", "tlsPrivateKeyFile": "key",
            "podLogsDir": node.path("logs"), "volumePluginDir": node.path("plugins"),
            "cgroupRoot": format!("/{}", self.cgroup.0), "failSwapOn": false,
            "makeIPTablesUtilChains": false, "resolvConf": "", "syncFrequency": "10s",
            "runtimeRequestTimeout": "10m", "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "1Mi"},
        });
        fs::write(node.path("kubeconfig"), access.to_string()).unwrap();
        fs::write(node.path("kubelet.json"), kubelet.to_string()).unwrap();
    }

    fn command(&self, name: &str) -> Command {
        let own = prepared("kubernetes").join("bin").join(name);
        let program = own.to_str().filter(|_| own.exists()).unwrap_or(name);
        let mut command = self.node.network.command(program);
        command.current_dir(self.node.dir());
        command.env("HOME", self.node.dir()).env("GOGC", "400");
        command
    }

    fn launch(&mut self, name: &'static str, options: &str) {
        let running = self.command(name).args(options.split_whitespace()).start();
        self.programs.push((name, running));
    }

    pub fn kubectl(&self, args: &[&str]) -> Command {
        let mut kubectl = self.command("kubectl");
        kubectl.arg("--kubeconfig=kubeconfig").args(args);
        kubectl
    }

    /// Repeats a command of kubectl until it prints `text`.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, args: &[&str], text: &str) {
        let start = Instant::now();
        loop {
            let output = self.kubectl(args).run();
            if output.status == 0 && output.stdout.contains(text) {
                return println!("{what}: {} s", start.elapsed().as_secs());
            }
            let has_failed = self.programs.iter_mut().any(|(_, it)| it.has_ended());
            assert!(
                !has_failed && start.elapsed() < PATIENCE,
                "{what}: {output}\n{}",
                self.kubectl(&["events"]).run()
            );
            std::thread::sleep(Duration::from_secs(10));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (name, running) in self.programs.iter().filter(|_| std::thread::panicking()) {
            let log = running.stderr();
            let end = &log[log.floor_char_boundary(log.len().saturating_sub(3000))..];
            eprintln!("--- {name}\n{end}");
        }
    }
}
