package kube

import (
	"strings"
	"testing"
)

func TestElasticJobsReplaceSinglePods(t *testing.T) {
	const template = `{kind: Job, spec: {backoffLimit: 1, successPolicy: {rules: [{succeededCount: 3}]}, template: {spec: {}},
		podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}}}`
	text, err := manifest(template, func(j *Job) { j.Ranks, j.PerPod, j.Elastic = 8, 2, new(3) })
	if err != nil {
		t.Fatal(err)
	}
	for _, part := range []string{"backoffLimitPerIndex: 20", "maxFailedIndexes: 2", "succeededCount: 3", "train-py-0.train-py:29501,train-py:29501\n"} {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in\n%s", part, text)
		}
	}
	if own := strings.Index(text, "- 42"); own < 0 || own > strings.Index(text, "DisruptionTarget") || strings.Contains(text, "backoffLimit:") {
		t.Errorf("the template's rule does not come first, or one limit counts for all pods:\n%s", text)
	}
	if text, _ := manifest("", func(j *Job) { j.Elastic = new(1) }); !strings.Contains(text, "succeededCount: 1") {
		t.Errorf("a pod that is pending would keep the Job from completing:\n%s", text)
	}
	for complaint, change := range map[string]func(*Job){
		"--elastic is 0":            func(j *Job) { j.Elastic = new(0) },
		"--elastic is 3":            func(j *Job) { j.Elastic = new(3) },
		"be used with --servers":    func(j *Job) { j.Elastic, j.Servers = new(1), 1 },
		"sets TUTTI_ELASTIC itself": func(j *Job) { j.Elastic, j.Env = new(1), []string{"TUTTI_ELASTIC=2"} },
	} {
		if _, err := manifest("", change); err == nil || !strings.Contains(err.Error(), complaint) {
			t.Errorf("got %v, want %q", err, complaint)
		}
	}
}
