package kube

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

func manifest(template string, change func(*Job)) (string, error) {
	job := Job{Image: "example", Command: []string{"/opt/2_Train.py"}, Ranks: 2, PerPod: 1}
	if template != "" {
		var err error
		if job.Template, err = parseTemplate([]byte(template)); err != nil {
			return "", err
		}
	}
	if change != nil {
		change(&job)
	}
	text, err := Manifest(job)
	return string(text), err
}

var token = regexp.MustCompile(`token: \w{26}`)

var forms = map[string]string{
	"template":    "spec:\n  nodeName: a\n",
	"spec":        "nodeName: a",
	"JSON":        `{"spec": {"nodeName": "a"}}`,
	"Pod":         "{apiVersion: v1, kind: Pod, spec: {nodeName: a}}",
	"PodTemplate": "{apiVersion: v1, kind: PodTemplate, metadata: {name: x}, template: {spec: {nodeName: a}}}",
	"Job":         "{apiVersion: batch/v1, kind: Job, spec: {template: {spec: {nodeName: a, restartPolicy: Never}}}}",
	"CronJob":     "{kind: CronJob, spec: {schedule: '@daily', jobTemplate: {spec: {template: {spec: {nodeName: a}}}}}}",
	"MPIJob":      "{kind: MPIJob, spec: {mpiReplicaSpecs: {Launcher: {template: {spec: {}}}, Worker: {template: {spec: {nodeName: a}}}}}}",
	"JobSet":      "{kind: JobSet, spec: {replicatedJobs: [{name: a, template: {spec: {template: {spec: {nodeName: a}}}}}]}}",
	"List":        "{kind: List, items: [{kind: Deployment, spec: {replicas: 2, template: {spec: {nodeName: a}}}}]}",
	"merge key":   "<<: {nodeName: b}\nnodeName: a",
	"Windows":     "\ufeff# mine\r\n---\r\nspec:\r\n  nodeName: a\r\n---\r\n",
}

func TestFormsOfOneTemplateGiveOneManifestAndFreshTokens(t *testing.T) {
	first, _ := manifest(forms["template"], nil)
	if !strings.Contains(first, "nodeName: a") || !strings.Contains(first, "subdomain: train-py") {
		t.Fatalf("got %s", first)
	}
	for form, text := range forms {
		got, err := manifest(text, nil)
		if err != nil || got == first || token.ReplaceAllString(got, "") != token.ReplaceAllString(first, "") {
			t.Errorf("%s: %v\n%s", form, err, got)
		}
	}
}

func TestEscapesOfJSON(t *testing.T) {
	template, err := parseTemplate([]byte(`{"metadata": {"annotations": {"a\/b": "caf\u00e9 \ud83d\ude00 \\ud83d \"\u0085"}}}`))
	top := template.pod
	if want := "map[metadata:map[annotations:map[a/b:caf\u00e9 \U0001f600 \\ud83d \"\u0085]]]"; err != nil || fmt.Sprint(top) != want {
		t.Errorf("got %q and the error %v, want %q", fmt.Sprint(top), err, want)
	}
}

func TestTemplateOverridesDefaults(t *testing.T) {
	for _, c := range []struct{ template, has, lacks string }{
		{"securityContext: {runAsUser: null}", "runAsNonRoot: true", "runAsUser"},
		{"securityContext: {runAsUser: 0}", "runAsNonRoot: false", "65532"},
		{"containers: [{securityContext: {privileged: true}}]", "privileged: true", "allowPrivilegeEscalation"},
		{"containers: [{securityContext: {capabilities: {add: [IPC_LOCK]}}}]", "- ALL", "privileged"},
		{"containers: [{volumeMounts: [{name: mine, mountPath: /tmp}]}]", "name: mine", "tutti-tmp"},
		{"{}", "medium: Memory", "sizeLimit"},
		{"containers: [{volumeMounts: [{name: mine, mountPath: /dev/shm/}]}]", "name: mine", "tutti-shm"},
		{"metadata:\n  annotations:\n    a: |\n      b\n\n      note:\u00a0kept", "kept", "no-break"},
		{"hostNetwork: true", "dnsPolicy: ClusterFirstWithHostNet", "hostname"},
	} {
		if got, err := manifest(c.template, nil); err != nil || !strings.Contains(got, c.has) || strings.Contains(got, c.lacks) {
			t.Errorf("%s: want %q and no %q, got %v\n%s", c.template, c.has, c.lacks, err, got)
		}
	}
}

func TestAWorkloadKeepsWhatAJobCanHave(t *testing.T) {
	const file = `{kind: ConfigMap, metadata: {name: settings}, data: {a: "yes"}}
---
{kind: Service, metadata: {name: train-py}, spec: {type: NodePort}}
---
kind: CronJob
metadata: {name: old, namespace: research, labels: {queue: team}, annotations: {owner: me}}
spec:
  schedule: '@daily'
  jobTemplate:
    metadata: {labels: {run: nightly}}
    spec: {suspend: true, activeDeadlineSeconds: 36000000, backoffLimit: 6, template: {spec: {}}}
`
	var template *Template
	text, err := manifest(file, func(j *Job) { template, j.Labels = j.Template, map[string]string{"run": "7"} })
	documents := strings.Split(text, "---\n")
	if err != nil || len(documents) != 4 || strings.Count(text, "namespace: research") != 4 || !strings.Contains(documents[0], `a: "yes"`) {
		t.Fatalf("%v\n%s", err, text)
	}
	for _, want := range []string{"queue: team", `run: "7"`, "owner: me", "suspend: true", "activeDeadlineSeconds: 36000000", "backoffLimit: 0"} {
		if !strings.Contains(documents[3], want) {
			t.Errorf("the Job lacks %q:\n%s", want, documents[3])
		}
	}
	if got, want := fmt.Sprint(template.LeftOut), "[CronJob.spec.schedule CronJob.spec.jobTemplate.spec.backoffLimit the Service train-py]"; got != want {
		t.Errorf("%s is left out, want %s", got, want)
	}
}

func TestWhatCountsOnOtherPodsIsChangedOrNamed(t *testing.T) {
	const file = `kind: Job
metadata: {finalizers: [example.com/keep], ownerReferences: [{kind: CronJob, name: old}]}
spec:
  backoffLimitPerIndex: 1
  successPolicy: {rules: [{succeededIndexes: 0-99}]}
  podFailurePolicy: {rules: [{action: FailIndex, onExitCodes: {operator: In, values: [42]}}]}
  template: {spec: {}}
`
	var template *Template
	text, err := manifest(file, func(j *Job) { template = j.Template })
	if err != nil || !strings.Contains(text, "action: FailJob") || strings.Contains(text, "succeededIndexes") {
		t.Fatalf("%v\n%s", err, text)
	}
	const want = "[Job.metadata.finalizers Job.metadata.ownerReferences Job.spec.backoffLimitPerIndex Job.spec.successPolicy]"
	if got := fmt.Sprint(template.LeftOut); got != want {
		t.Errorf("%s is left out, want %s", got, want)
	}
}

var badTemplates = map[string]string{
	"restartPolicy: Always":                      "needs Never",
	"restartPolicy: [a]":                         "needs Never",
	"metadata: {labels: {version: 1.10}}":        "put its value in quotes",
	"metadata:\n  labels:\n    a:\u00a0b":        "line 3 has a no-break space",
	"args: |\n  a\nnodeSelector:\n\u00a0 a: b":   "line 4 has a no-break space",
	"metadata: {labels: a}":                      "labels must be a mapping",
	"hostname: a":                                "named after its index",
	"containers: [{env: [{name: RANK}]}]":        "sets RANK itself",
	"containers: {name: a}":                      "containers must be a list",
	"securityContext: 7":                         "securityContext must be a mapping",
	"spec: {}\nnodeName: a":                      `no "nodeName"`,
	"{apiVersion: v1, kind: Service, spec: {}}":  "no pod template, only: Service",
	"nodeName: a\n---\nnodeName: b":              "2 pod templates",
	"nodeName: a\nnodeName: b":                   "line 2",
	"spec:\n\tnodeName: a":                       "line 2",
	"// mine\n{}":                                "begins with a comment",
	"{\"nodeName\": \"a\", \"nodeName\": \"b\"}": "already defined",
	"- a":       "not a mapping",
	"# nothing": "no pod template",
	strings.Repeat("# padding\n", maxTemplate/8): "larger than",
}

func TestBadTemplatesAreRefused(t *testing.T) {
	for template, want := range badTemplates {
		if _, err := manifest(template, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", template, err, want)
		}
	}
}

func TestBadJobsAreRefused(t *testing.T) {
	for want, change := range map[string]func(*Job){
		"positive multiple":  func(j *Job) { j.PerPod = 3 },
		"at most 1024":       func(j *Job) { j.Ranks, j.PerPod = 2048, 2048 },
		"set by Kubernetes":  func(j *Job) { j.Labels = map[string]string{"job-name": "other"} },
		"limit of 100000":    func(j *Job) { j.Ranks = maxPods + 1 },
		"begin with":         func(j *Job) { j.Name = "My_Job" },
		"too long":           func(j *Job) { j.Name = strings.Repeat("a", 62) },
		"--namespace":        func(j *Job) { j.Namespace = "a\nb" },
		"add --image":        func(j *Job) { j.Image = "" },
		"not UTF-8":          func(j *Job) { j.Command = []string{"caf\xe9"} },
		"label":              func(j *Job) { j.Labels = map[string]string{"a": "b c"} },
		"such as rdma/hca":   func(j *Job) { j.Resources = map[string]int{"hca": 1} },
		"TUTTI_TOKEN itself": func(j *Job) { j.Env = []string{"TUTTI_TOKEN=plain"} },
	} {
		if _, err := manifest("", change); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzTemplate(f *testing.F) {
	for _, text := range forms {
		f.Add(text)
	}
	for text := range badTemplates {
		f.Add(text[:min(len(text), 100)])
	}
	f.Fuzz(func(t *testing.T, template string) {
		if got, err := manifest(template, nil); err == nil && !strings.Contains(got, "\n      restartPolicy: Never\n") {
			t.Fatalf("got %s", got)
		}
	})
}
