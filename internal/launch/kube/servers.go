package kube

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tutti/tutti/internal/kv/shard"
)

const (
	serverPort = "29600" // the default of tutti kv serve
	gpuName    = "nvidia.com/gpu"
)

// addServers names the parameter servers in the workers' environment, and returns their objects: a second
// Indexed Job, whose pods exit when the workers have, and its Service. They are made from the workers'
// template, for its volumes, but get no GPU.
func (j *Job) addServers() ([]object, error) {
	switch {
	case j.Servers < 0 || j.Servers > shard.MaxServers:
		return nil, fmt.Errorf("--servers is %d, and must be 0 to %d", j.Servers, shard.MaxServers)
	case j.Restarts < 0 || j.Restarts > 0 && j.Servers == 0 && j.Elastic == nil:
		return nil, errors.New("--restarts is how often servers, or an elastic job, are restarted; it cannot be negative, and needs --servers or --elastic")
	case j.Servers == 0:
		return nil, nil
	}
	s := *j
	s.Name, s.Command, s.Ranks, s.PerPod = j.Name+"-servers", []string{"tutti", "kv", "serve"}, j.Servers, 1
	s.Resources, s.Template = maps.Clone(j.Resources), new(*j.Template)
	s.Template.settings = kept(j.Template.settings, "suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "managedBy")
	delete(s.Resources, gpuName)
	if err := s.check(); err != nil {
		return nil, err
	}
	template, err := s.podTemplate()
	if err != nil {
		return nil, err
	}
	j.makeServer(template)

	addrs := make([]string, j.Servers)
	for i := range addrs {
		addrs[i] = fmt.Sprintf("%[1]s-%[2]d.%[1]s:%[3]s", s.Name, i, serverPort)
	}
	j.Env = append(slices.Clip(j.Env), "TUTTI_SERVERS="+strings.Join(addrs, ","))
	if j.Restarts > 0 && j.Servers > 1 && !slices.ContainsFunc(j.Env, func(v string) bool { return strings.HasPrefix(v, "TUTTI_REPLICAS=") }) {
		j.Env = append(j.Env, "TUTTI_REPLICAS=2")
	}
	limit := j.Restarts
	if limit > 0 {
		limit++ // Kubernetes ends a Job when its containers' restarts reach the limit, not when they pass it
	}
	return s.objects(template, limit), nil
}

// makeServer takes from a pod's template what only ranks have a use for.
func (j *Job) makeServer(template object) {
	var e editor // podTemplate has checked all that it reads
	spec := e.object(template, "spec")
	if j.Restarts > 0 {
		spec["restartPolicy"] = "OnFailure" // the pod stays, and keeps its address
	}
	containers, made := spec["containers"].([]object)
	if !made {
		containers = e.objects(spec, "containers")
	}
	container := containers[0]
	for _, name := range []string{"livenessProbe", "readinessProbe", "startupProbe"} {
		delete(container, name)
	}
	if resources, ok := container["resources"].(object); ok {
		for _, amounts := range resources {
			if amounts, ok := amounts.(object); ok {
				delete(amounts, gpuName)
			}
		}
	}
	env := container["env"].([]object)
	env[slices.IndexFunc(env, has("name", "TUTTI_TOKEN"))]["valueFrom"] = object{"secretKeyRef": object{"name": j.Name, "key": "token"}}
	container["env"] = slices.DeleteFunc(env, func(variable object) bool {
		name, _ := variable["name"].(string)
		return slices.Contains(strings.Fields("MASTER_ADDR MASTER_PORT TUTTI_ADDR WORLD_SIZE RANK LOCAL_RANK LOCAL_WORLD_SIZE"), name)
	})
}
