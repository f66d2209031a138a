package kube

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

const (
	// Each pod has a network of its own, so these are always free.
	masterPort     = "29500"
	rendezvousPort = "29501"

	// anyUser stands in for an image's user, which is root more often than not.
	anyUser = 65532
)

// podTemplate merges the job into the user's template. What ranks need in order to meet is required, and a
// template that contradicts it is refused. All else is a default, which the template overrides or, with null, removes.
func (j Job) podTemplate() (object, error) {
	var e editor
	template := clone(j.Template.pod).(object)
	j.label(&e, template)
	spec := e.object(template, "spec")
	e.require(spec, "subdomain", j.Name)
	e.require(spec, "restartPolicy", "Never")
	if _, ok := spec["hostname"]; ok {
		e.fail("it sets hostname, but each pod is named after its index; remove that")
	}
	containers := e.objects(spec, "containers")
	if len(containers) == 0 {
		containers = []object{{}}
		spec["containers"] = containers
	}
	j.fillContainer(&e, containers[0])
	addScratch(&e, spec, containers[0])
	restrict(&e, spec, append(containers, e.objects(spec, "initContainers")...))
	// Service links would set TUTTI_PORT and the like for any service that is named tutti.
	fill(spec, object{"automountServiceAccountToken": false, "enableServiceLinks": false})
	if spec["hostNetwork"] == true {
		fill(spec, object{"dnsPolicy": "ClusterFirstWithHostNet"})
	}
	return template, e.err
}

// isControllers reports whether a label is one that Kubernetes gives a Job's pods. A template that kubectl get has
// printed has those of its old Job, with which the API server refuses the new one.
func isControllers(label string) bool {
	return label == "job-name" || label == "controller-uid" || strings.HasPrefix(label, "batch.kubernetes.io/")
}

// label adds the job's labels to those of the template.
func (j Job) label(e *editor, template object) {
	if metadata, ok := template["metadata"].(object); (template["metadata"] == nil || ok && len(metadata) == 0) && len(j.Labels) == 0 {
		delete(template, "metadata")
		return
	}
	labels := e.object(e.object(template, "metadata"), "labels")
	maps.DeleteFunc(labels, func(name string, _ any) bool { return isControllers(name) })
	for name, value := range j.Labels {
		labels[name] = value
	}
	for name, value := range labels {
		if _, ok := value.(string); !ok {
			e.fail("the label %s is not text; put its value in quotes", name)
		}
	}
}

// fillContainer makes a container run the ranks.
func (j Job) fillContainer(e *editor, container object) {
	fill(container, object{"name": "ranks", "terminationMessagePolicy": "FallbackToLogsOnError"})
	if j.Image != "" {
		container["image"] = j.Image
	} else if container["image"] == nil && e.err == nil {
		e.err = errors.New("no image is given; add --image")
	}
	var command []string
	if j.PerPod > 1 {
		command = []string{"tutti", "run", "-n", strconv.Itoa(j.PerPod),
			"--nodes", strconv.Itoa(j.pods()), "--node-rank", "$(JOB_COMPLETION_INDEX)"}
		if j.Elastic != nil {
			command = append(command, "--elastic", strconv.Itoa(*j.Elastic))
		}
		command = append(command, "--")
	}
	for _, word := range j.Command {
		command = append(command, literal(word))
	}
	container["command"] = command
	delete(container, "args")
	container["env"] = j.environment(e, e.objects(container, "env"))
	for name, count := range j.Resources {
		resources := e.object(container, "resources")
		e.object(resources, "limits")[name] = count
		if requests, ok := resources["requests"].(object); ok {
			delete(requests, name) // for a device it must equal the limit, which is also its default
		}
	}
}

// environment puts the job's variables before the template's, which may refer to them.
func (j Job) environment(e *editor, own []object) []object {
	plain := func(name, value string) object { return object{"name": name, "value": value} }
	annotated := func(name, annotation string) object {
		field := object{"fieldPath": "metadata.annotations['batch.kubernetes.io/" + annotation + "']"}
		return object{"name": name, "valueFrom": object{"fieldRef": field}}
	}
	first := j.Name + "-0." + j.Name
	addr := first + ":" + rendezvousPort
	if j.Elastic != nil {
		addr = j.members()
	}
	env := []object{
		plain("MASTER_ADDR", first), plain("MASTER_PORT", masterPort), plain("TUTTI_ADDR", addr),
		{"name": "TUTTI_TOKEN", "valueFrom": object{"secretKeyRef": object{"name": j.Name, "key": "token"}}},
		plain("WORLD_SIZE", strconv.Itoa(j.Ranks)),
	}
	if j.Elastic != nil {
		env = append(env, plain("TUTTI_ELASTIC", strconv.Itoa(*j.Elastic)),
			annotated("JOB_INDEX_FAILURES", "job-index-failure-count"), annotated("JOB_INDEX_EVICTIONS", "job-index-ignored-failure-count"),
			plain("TUTTI_REPLACED", "$(JOB_INDEX_FAILURES)+$(JOB_INDEX_EVICTIONS)/"+strconv.Itoa(j.Restarts)))
	}
	if j.PerPod == 1 {
		env = append(env, annotated("RANK", "job-completion-index"), plain("LOCAL_RANK", "0"), plain("LOCAL_WORLD_SIZE", "1"))
	}
	for _, entry := range j.Env {
		name, value, _ := strings.Cut(entry, "=")
		own = append(slices.DeleteFunc(own, has("name", name)), plain(name, literal(value)))
	}
	for _, variable := range env {
		if slices.ContainsFunc(own, has("name", variable["name"])) && e.err == nil {
			e.err = fmt.Errorf("the job sets %s itself; remove it from the template or from -x", variable["name"])
		}
	}
	return append(env, own...)
}

// literal escapes text from Kubernetes, which replaces $(NAME) with a variable and $$ with $.
func literal(text string) string {
	var escaped strings.Builder
	for i := range len(text) {
		if strings.HasPrefix(text[i:], "$(") || strings.HasPrefix(text[i:], "$$") {
			escaped.WriteByte('$')
		}
		escaped.WriteByte(text[i])
	}
	return escaped.String()
}

// addScratch gives the container a /tmp to write to, since its root is read-only, and more than the 64 MB of /dev/shm
// that a pod gets, through which a data loader's workers pass their batches.
func addScratch(e *editor, spec, container object) {
	mounts, volumes := e.objects(container, "volumeMounts"), e.objects(spec, "volumes")
	add := func(name, path string, emptyDir object) {
		if !slices.ContainsFunc(mounts, has("mountPath", path)) && !slices.ContainsFunc(mounts, has("mountPath", path+"/")) {
			mounts = append(mounts, object{"name": name, "mountPath": path})
			volumes = append(volumes, object{"name": name, "emptyDir": emptyDir})
			container["volumeMounts"], spec["volumes"] = mounts, volumes
		}
	}
	if add("tutti-tmp", "/tmp", object{}); spec["hostIPC"] != true { // that shares the node's
		add("tutti-shm", "/dev/shm", object{"medium": "Memory"})
	}
}

// restrict adds what the restricted Pod Security level demands, short of contradicting a template that wants more.
func restrict(e *editor, spec object, containers []object) {
	isRoot := func(context object) bool { return fmt.Sprint(context["runAsUser"]) == "0" }
	pod := e.object(spec, "securityContext")
	root := isRoot(pod)
	for _, container := range containers {
		context := e.object(container, "securityContext")
		root = root || isRoot(context)
		if context["privileged"] != true {
			fill(context, object{"allowPrivilegeEscalation": false})
			fill(e.object(context, "capabilities"), object{"drop": []string{"ALL"}})
		}
	}
	fill(e.object(containers[0], "securityContext"), object{"readOnlyRootFilesystem": true})
	fill(pod, object{"runAsNonRoot": !root, "runAsUser": anyUser, "seccompProfile": object{"type": "RuntimeDefault"}})
}
