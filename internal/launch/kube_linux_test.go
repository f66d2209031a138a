package launch_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tutti/tutti/internal/manual"
	"github.com/tutti/tutti/internal/testenv"
)

// controlPlane is a real etcd, API server and controller manager on this test host. It has no kubelet.
type controlPlane struct {
	t   *testing.T
	bin string
}

func startControlPlane(t *testing.T) controlPlane {
	const dir = "/run/kubernetes"
	k := controlPlane{t, filepath.Join(testenv.Conda(t, "kubernetes"), "bin")}
	write(t, dir+"/tokens", "password,tester,1,system:masters\n", 0o600)
	write(t, dir+"/config", `{apiVersion: v1, kind: Config, current-context: test,
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: apiserver.crt}}],
users: [{name: test, user: {token: password}}],
contexts: [{name: test, context: {cluster: test, user: test, namespace: training}}]}`, 0o600)
	t.Setenv("KUBECONFIG", dir+"/config")
	on(t, 0, testenv.Program(t, "openssl")+" ecparam -name prime256v1 -genkey -noout -out "+dir+"/key")

	k.serve("etcd", "--data-dir="+dir+"/etcd")
	k.serve("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+dir, "--token-auth-file="+dir+"/tokens",
		"--bind-address=127.0.0.1", "--advertise-address=10.88.0.1", "--service-cluster-ip-range=10.96.0.0/24",
		"--service-account-issuer=test", "--service-account-key-file="+dir+"/key", "--service-account-signing-key-file="+dir+"/key")
	eventually(t, "the API server listens", func() bool { return on(t, 0, "ss -Hlnt sport = :6443") != "" })
	k.await("the API server is ready", "get", "--raw=/readyz")
	k.serve("kube-controller-manager", "--kubeconfig="+dir+"/config", "--leader-elect=false", "--secure-port=0",
		"--controllers=job-controller,serviceaccount-controller")
	k.apply(`{apiVersion: v1, kind: Namespace, metadata: {name: training, labels: {pod-security.kubernetes.io/enforce: restricted}}}`)
	k.await("the namespace has its account", "get", "serviceaccount", "default")
	return k
}

func (k controlPlane) serve(program string, args ...string) {
	var log bytes.Buffer
	cmd := exec.CommandContext(k.t.Context(), filepath.Join(k.bin, program), args...)
	cmd.Stderr = &log
	must(k.t, cmd.Start())
	k.t.Cleanup(func() {
		if _ = cmd.Wait(); k.t.Failed() {
			k.t.Logf("%s ended with:\n%s", program, log.Bytes()[max(0, log.Len()-2000):])
		}
	})
}

func (k controlPlane) kubectl(args ...string) *run {
	return prepare(k.t, filepath.Join(k.bin, "kubectl"), args...)
}

func (k controlPlane) await(what string, args ...string) {
	eventually(k.t, what, func() bool { return k.kubectl(args...).Run() == nil })
}

// apply treats a warning, such as one about an unknown field, as an error.
func (k controlPlane) apply(manifest string) {
	r := k.kubectl("apply", "--warnings-as-errors", "--validate=strict", "-f", "-")
	r.Stdin = strings.NewReader(manifest)
	r.exits(0)
}

func (k controlPlane) get(into any, args ...string) {
	must(k.t, json.Unmarshal(k.kubectl(append([]string{"get", "-o", "json"}, args...)...).exits(0).stdout.Bytes(), into))
}

// pod is what the test reads of a Pod.
type pod struct {
	Metadata struct {
		Name                string
		Labels, Annotations map[string]string
	}
	Status struct{ Phase string }
	Spec   struct {
		Hostname, Subdomain string
		NodeSelector        map[string]string
		SecurityContext     struct{ RunAsUser int }
		Containers          []struct {
			Command, Args []string
			Resources     struct{ Limits map[string]string }
			Env           []struct {
				Name, Value string
				ValueFrom   struct {
					FieldRef     struct{ FieldPath string }
					SecretKeyRef struct{ Name, Key string }
				}
			}
		}
	}
}

// submit applies what tutti kube prints, and returns the pods that the job's Service selects.
func (k controlPlane) submit(name string, pods int, args ...string) []pod {
	k.apply(prepare(k.t, testenv.Build(k.t, "cmd/tutti"), append([]string{"kube"}, args...)...).exits(0).stdout.String())
	return k.pods(name, pods)
}

func (k controlPlane) pods(name string, pods int) []pod {
	var service struct {
		Spec struct {
			ClusterIP                string
			PublishNotReadyAddresses bool
			Selector                 map[string]string
		}
	}
	if k.get(&service, "service", name); service.Spec.ClusterIP != "None" || !service.Spec.PublishNotReadyAddresses {
		k.t.Fatalf("this service gives pods no names from the start: %+v", service)
	}
	query := []string{"pods"}
	for label, value := range service.Spec.Selector {
		query = append(query, "--selector="+label+"="+value)
	}
	var list struct{ Items []pod }
	eventually(k.t, "the pods are made", func() bool { k.get(&list, query...); return len(list.Items) == pods })
	for _, p := range list.Items {
		if p.Spec.Subdomain != name {
			k.t.Fatalf("%s is in the subdomain %q, which has no service", p.Metadata.Name, p.Spec.Subdomain)
		}
	}
	return list.Items
}

var (
	fieldPath = regexp.MustCompile(`^metadata\.(labels|annotations)\['(.*)'\]$`)
	reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)
)

// runPod does a kubelet's part on a test host: it runs the pod's command with the pod's name, user and variables,
// on read-only file systems and with no home.
func (k controlPlane) runPod(p pod, host int) *run { return k.preparePod(p, host).start() }

func (k controlPlane) preparePod(p pod, host int) *run {
	values := map[string]string{"$$": "$"}
	expand := func(text string) string {
		return reference.ReplaceAllStringFunc(text, func(match string) string {
			if value, ok := values[match]; ok {
				return value
			}
			return match
		})
	}
	container := p.Spec.Containers[0]
	words := []string{"PATH=/run/image"}
	for _, v := range container.Env {
		value := expand(v.Value)
		if field := fieldPath.FindStringSubmatch(v.ValueFrom.FieldRef.FieldPath); field != nil {
			value = map[string]map[string]string{"labels": p.Metadata.Labels, "annotations": p.Metadata.Annotations}[field[1]][field[2]]
		} else if ref := v.ValueFrom.SecretKeyRef; ref.Name != "" {
			var secret struct{ Data map[string][]byte }
			k.get(&secret, "secret", ref.Name)
			value = string(secret.Data[ref.Key])
		}
		values["$("+v.Name+")"], words = value, append(words, v.Name+"="+value)
	}
	for _, word := range slices.Concat(container.Command, container.Args) {
		words = append(words, expand(word))
	}
	contain := fmt.Sprintf(`hostname %s; cd /; for m in / /run /dev/shm; do mount -o remount,bind,ro $m; done
		exec setpriv --reuid %d --regid %[2]d --clear-groups --no-new-privs --bounding-set -all env -i "$@"`,
		p.Spec.Hostname, p.Spec.SecurityContext.RunAsUser)
	return prepare(k.t, "on", slices.Concat([]string{fmt.Sprint("host", host), "unshare", "--mount", "--uts", "sh", "-ec", contain, "pod"}, words)...)
}

// publish does cluster DNS's part for pods that run on the hosts of their index.
func publish(t *testing.T, pods []pod) {
	for i, p := range pods {
		on(t, 0, fmt.Sprintf("echo 10.88.0.%d %s.%s >>/etc/hosts", i+1, p.Spec.Hostname, p.Spec.Subdomain))
	}
}

// publishService gives a headless Service's name the addresses of the first hosts.
func publishService(t *testing.T, name string, hosts int) {
	for i := range hosts {
		on(t, 0, fmt.Sprintf("echo 10.88.0.%d %s >>/etc/hosts", i+1, name))
	}
}

// stopPods asks the pods of an elastic job to end.
func stopPods(t *testing.T, runs []*watched) {
	for _, r := range runs {
		r.signal(syscall.SIGTERM, r.containerPid())
		r.ends(143, "left")
	}
}

// containerPid returns the first process of a pod. On another host it is the child of the one that has entered that.
func (w *watched) containerPid() int {
	pid := w.Process.Pid
	if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); string(name) == "nsenter\n" {
		children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
		must(w.t, err)
		_, err = fmt.Sscan(string(children), &pid)
		must(w.t, err)
	}
	return pid
}

func TestKubernetes(t *testing.T) {
	if testenv.Conda(t, "kubernetes"); !enter(t) {
		return
	}
	for _, program := range []string{sumProgram(t), memberProgram(t), storeProgram(t), testenv.Build(t, "cmd/tutti")} {
		on(t, 0, "install -d -m 755 /run/image; install -m 755 '"+program+"' /run/image")
	}
	k := startControlPlane(t)

	t.Run("ranks wait for the first pod's name", func(t *testing.T) {
		k.t = t
		args := []string{"two words", "$(RANK)", "$$HOME", "$$(x", "yes", "1e3", "null", "a: b #c", "", "new\nline\u0085"}
		pods := k.submit("sum", 3, append([]string{"-n", "3", "--image", "example", "--", "sum"}, args...)...)
		runs := []*run{2: k.runPod(pods[2], 2), 1: k.runPod(pods[1], 1), 0: k.runPod(pods[0], 0)}
		eventually(t, "rank 0 listens", func() bool { return on(t, 0, "ss -Hlnt sport = :29501") != "" })
		publish(t, pods)
		for i, r := range runs {
			r.exits(0).prints(sums(3, args...)[i][len("[0] "):])
		}
	})
	t.Run("parameter servers", func(t *testing.T) {
		k.t = t
		args := []string{"-n", "2", "--servers", "1", "--restarts", "2", "--image", "example", "--", "store", "unsaved"}
		servers, workers := k.submit("store-servers", 1, args...), k.pods("store", 2)
		publish(t, slices.Concat(workers, servers))
		server := k.runPod(servers[0], 2)
		for _, r := range []*run{k.runPod(workers[0], 0), k.runPod(workers[1], 1)} {
			if r.exits(0); !strings.Contains(r.stdout.String(), "8 to 8") {
				t.Errorf("a worker printed %q", &r.stdout)
			}
		}
		server.exits(0)

		// The Job outlasts the restarts that were asked for, and no more.
		const status = `{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}],
			"containerStatuses": [{"name": "ranks", "image": "example", "imageID": "", "ready": true, "restartCount": %d}]}}`
		restart := func(count int) {
			k.kubectl("patch", "pod", servers[0].Metadata.Name, "--subresource=status", "-p", fmt.Sprintf(status, count)).exits(0)
		}
		restart(2)
		var job struct {
			Status struct {
				Ready      int
				Conditions []any
			}
		}
		eventually(t, "the controller has seen the restarts", func() bool {
			k.get(&job, "job/store-servers")
			return job.Status.Ready+len(job.Status.Conditions) > 0
		})
		if job.Status.Conditions != nil {
			t.Fatalf("two restarts end the servers' Job: %v", job.Status.Conditions)
		}
		restart(3)
		k.kubectl("wait", "--timeout=1m", "--for=condition=FailureTarget", "job/store-servers").exits(0)
	})
	t.Run("one failed pod ends the job", func(t *testing.T) {
		k.t = t
		pods := k.submit("failing", 2, "-n", "2", "--name", "failing", "--image", "example", "--", "sum")
		k.kubectl("patch", "pod", pods[1].Metadata.Name, "--subresource=status", "-p", `{"status": {"phase": "Failed"}}`).exits(0)
		k.kubectl("wait", "--timeout=1m", "--for=condition=FailureTarget", "job/failing").exits(0)
		k.kubectl("wait", "--timeout=1m", "--for=delete", "pod/"+pods[0].Metadata.Name).exits(0)
	})
	t.Run("an elastic job replaces single pods", func(t *testing.T) {
		k.t = t
		pods := k.submit("spot", 3, "-n", "3", "--elastic", "2", "--name", "spot", "--image", "example", "--", "member")
		publish(t, pods)
		publishService(t, "spot", 3)
		runs := []*watched{watch(k.preparePod(pods[0], 0)), watch(k.preparePod(pods[1], 1)), watch(k.preparePod(pods[2], 2))}
		runs[1].members(3, upTo(1))
		on(t, 0, fmt.Sprint("kill -9 ", runs[0].members(3, upTo(1))[0]))
		runs[1].members(2, upTo(1))
		k.kubectl("patch", "pod", pods[0].Metadata.Name, "--subresource=status", "-p", `{"status": {"phase": "Failed",
			"conditions": [{"type": "DisruptionTarget", "status": "True"}]}}`).exits(0)

		next := k.pods("spot", 4)
		next = slices.DeleteFunc(next, func(p pod) bool { return p.Status.Phase == "Failed" })
		if len(next) != 3 || next[1].Metadata.Name != pods[1].Metadata.Name || next[2].Metadata.Name != pods[2].Metadata.Name {
			t.Fatalf("it is not the first pod alone that was replaced: %+v", next)
		}
		if count := next[0].Metadata.Annotations["batch.kubernetes.io/job-index-failure-count"]; count != "0" {
			t.Errorf("after an eviction the index has %q failures", count)
		}
		runs[0] = watch(k.preparePod(next[0], 0))
		for _, r := range runs {
			r.members(3, upTo(1))
		}
		stopPods(t, runs)
	})
	t.Run("an elastic job that loses all members starts anew only if it may", func(t *testing.T) {
		k.t = t
		const evicted = `{"status": {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}}`
		for name, restarts := range map[string]string{"once": "0", "twice": "1"} {
			pods := k.submit(name, 2, "-n", "2", "--elastic", "1", "--restarts", restarts, "--name", name, "--image", "example", "--", "member")
			publish(t, pods)
			publishService(t, name, 2)
			for _, p := range pods {
				k.kubectl("patch", "pod", p.Metadata.Name, "--subresource=status", "-p", evicted).exits(0)
			}
		}
		next := func(name string) (runs []*watched) {
			for host, p := range slices.DeleteFunc(k.pods(name, 4), func(p pod) bool { return p.Status.Phase == "Failed" }) {
				runs = append(runs, watch(k.preparePod(p, host)))
			}
			return runs
		}
		for _, r := range next("once") {
			r.ends(1, "all members of the job have been lost")
		}
		runs := next("twice")
		runs[0].members(2, upTo(1))
		runs[1].members(2, upTo(1))
		stopPods(t, runs)
	})
	t.Run("elastic pods with several ranks", func(t *testing.T) {
		k.t = t
		pods := k.submit("pairs", 2, "-n", "4", "--per-pod", "2", "--elastic", "2", "--name", "pairs", "--image", "example", "--", "member")
		publish(t, pods)
		publishService(t, "pairs", 2)
		first, second := watch(k.preparePod(pods[0], 0)), watch(k.preparePod(pods[1], 1))
		lost := second.members(4, []int{2, 3})[3]
		on(t, 1, fmt.Sprint("kill -9 ", lost))
		second.members(4, []int{2, 3}, lost)
		first.members(4, upTo(2))
		stopPods(t, []*watched{first})
		second.members(2, []int{2, 3})
		first = watch(k.preparePod(pods[0], 0))
		first.members(4, upTo(2))
		stopPods(t, []*watched{first, second})
	})
	t.Run("the guide", func(t *testing.T) {
		k.t = t
		k.apply(`{apiVersion: v1, kind: Namespace, metadata: {name: guide, labels: {pod-security.kubernetes.io/enforce: restricted}}}`)
		k.await("the namespace has its account", "get", "--namespace=guide", "serviceaccount", "default")
		dir := t.TempDir()
		const setup = `kubectl() { command kubectl --namespace=guide --warnings-as-errors "$@"; }; exec 2>&1` + "\n"
		manual.Follow(t, "docs/guide/kubernetes.md", func(script string) string {
			r := prepare(t, "bash", "-eo", "pipefail", "-c", setup+script).with("PATH=/run/image:" + k.bin + ":" + os.Getenv("PATH"))
			r.Dir = dir
			return r.exits(0).stdout.String()
		})
		for job, pods := range map[string]int{"big": 2, "spot": 8, "train": 4} {
			k.kubectl("wait", "--namespace=guide", "--timeout=1m", fmt.Sprint("--for=jsonpath={.status.active}=", pods), "job/"+job).exits(0)
		}
	})
	t.Run("a job as kubectl prints it is a template", func(t *testing.T) {
		k.t = t
		k.apply(`{apiVersion: batch/v1, kind: Job, metadata: {name: old, labels: {queue: team}}, spec: {activeDeadlineSeconds: 3600,
			template: {spec: {restartPolicy: Never, securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}},
			containers: [{name: main, image: example, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}}}}`)
		template := filepath.Join(t.TempDir(), "old.yaml")
		write(t, template, k.kubectl("get", "-o", "yaml", "job/old").exits(0).stdout.String(), 0o644)
		k.submit("new", 2, "-n", "2", "--name", "new", "--template", template, "--", "sum")
		k.kubectl("get", "job/new", "-o", "jsonpath={.metadata.labels.queue} {.spec.activeDeadlineSeconds}").exits(0).prints("team 3600")
	})
	t.Run("template, devices and several ranks in a pod", func(t *testing.T) {
		k.t = t
		template := filepath.Join(t.TempDir(), "pod.yaml")
		must(t, os.WriteFile(template, []byte(`metadata: {labels: {team: vision}}
spec:
  nodeSelector: {pool: fast}
  securityContext: {runAsUser: 1000680000}
  initContainers: [{name: fetch, image: example}]
  containers: [{name: main, image: example, args: [old], resources: {limits: {cpu: 8}}}]
`), 0o644))
		pods := k.submit("wide", 2, "-n", "4", "--per-pod", "2", "--name", "wide", "--namespace", "training", "--template", template,
			"--gpus", "2", "--rdma", "rdma/hca", "--label", "run=7", "--", "sum")
		p := pods[0]
		got := fmt.Sprintln(p.Metadata.Labels["team"], p.Metadata.Labels["run"], p.Spec.NodeSelector, p.Spec.SecurityContext, p.Spec.Containers[0].Resources)
		if want := "vision 7 map[pool:fast] {1000680000} {map[cpu:8 nvidia.com/gpu:2 rdma/hca:1]}\n"; got != want {
			t.Errorf("the pod has %s, want %s", got, want)
		}
		publish(t, pods)
		for i, r := range []*run{k.runPod(pods[0], 0), k.runPod(pods[1], 1)} {
			r.exits(0).prints(sums(4)[2*i:][:2]...)
		}
	})
}
