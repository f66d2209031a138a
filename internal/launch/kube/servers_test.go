package kube

import (
	"strings"
	"testing"
)

func TestServersShareTheTemplateButNotItsGPUs(t *testing.T) {
	const template = "containers: [{resources: {limits: {nvidia.com/gpu: 1, memory: 9Gi}}, volumeMounts: [{name: saved, mountPath: /saved}]}]"
	text, err := manifest(template, func(j *Job) { j.Servers, j.Restarts = 2, 3 })
	documents := strings.Split(text, "---\n")
	if err != nil || len(documents) != 5 {
		t.Fatalf("%v\n%s", err, text)
	}
	workers, servers := documents[2], documents[4]
	for _, c := range []struct {
		document, text string
		has            bool
	}{
		{workers, "train-py-servers-0.train-py-servers:29600,train-py-servers-1.train-py-servers:29600", true},
		{workers, "nvidia.com/gpu", true}, {workers, "restartPolicy: Never", true},
		{servers, "memory: 9Gi", true}, {servers, "mountPath: /saved", true}, {servers, "name: train-py\n", true},
		{servers, "restartPolicy: OnFailure", true}, {servers, "backoffLimit: 4", true},
		{servers, "nvidia.com/gpu", false}, {servers, "RANK", false},
	} {
		if strings.Contains(c.document, c.text) != c.has {
			t.Errorf("it is not %v that %q is in\n%s", c.has, c.text, c.document)
		}
	}
	if _, err := manifest("", func(j *Job) { j.Restarts = 1 }); err == nil {
		t.Error("restarts without servers are taken")
	}
}
