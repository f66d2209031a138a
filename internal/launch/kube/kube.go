// Package kube writes the Kubernetes objects that run a job: an Indexed Job, the headless Service that gives its
// pods their names, and the Secret that holds its token.
package kube

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v2"

	"github.com/tutti/tutti/internal/launch/hostfile"
)

// Job describes what to run.
type Job struct {
	Name      string // empty to name it after the program
	Namespace string
	Labels    map[string]string
	Image     string
	Command   []string
	Env       []string // NAME=VALUE
	Ranks     int
	PerPod    int            // ranks; with more than one, the image must have tutti
	Servers   int            // parameter servers
	Restarts  int            // of those
	Elastic   *int           // the fewest ranks with which it goes on, if lost pods are replaced
	Resources map[string]int // the devices of each pod
	Template  *Template      // from ReadTemplate; Manifest changes it
}

// maxPods is Kubernetes' limit for an Indexed Job.
const maxPods = 100_000

// Kubernetes' rules for names. Compiling them takes milliseconds, which every other command would pay at its start.
const (
	serviceName   = `[a-z]([-a-z0-9]*[a-z0-9])?`
	namespaceName = `([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?`
	labelText     = `[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?`
	labelValue    = `(` + labelText + `)?`
	qualifiedName = `([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?` + labelText
)

func follows(rule, name string) bool { return regexp.MustCompile("^" + rule + "$").MatchString(name) }

// Manifest returns the job's objects as YAML, with a fresh token.
func Manifest(job Job) ([]byte, error) {
	if job.Name == "" {
		job.Name = nameAfter(job.Command[0])
	}
	if job.Template == nil {
		job.Template = new(Template)
	}
	if own, ok := job.Template.metadata["namespace"]; ok && job.Namespace == "" {
		job.Namespace = fmt.Sprint(own)
	}
	if err := cmp.Or(job.check(), job.checkElastic()); err != nil {
		return nil, err
	}
	servers, err := job.addServers()
	if err != nil {
		return nil, err
	}
	template, err := job.podTemplate()
	if err != nil {
		return nil, err
	}
	secret := object{"apiVersion": "v1", "kind": "Secret", "metadata": job.metadata(), "stringData": object{"token": rand.Text()}}
	own := slices.Concat([]object{secret}, job.objects(template, 0), servers) // one failed pod ends the job, unless it is elastic
	var documents [][]byte
	for _, o := range slices.Concat(job.others(own), own) {
		document, err := yaml.Marshal(o)
		if err != nil {
			return nil, err
		}
		documents = append(documents, document)
	}
	return bytes.Join(documents, []byte("---\n")), nil
}

// others returns the template's other objects, such as a ConfigMap, but for those whose place one of the job's own takes.
func (j Job) others(own []object) []object {
	identity := func(o object) string { return fmt.Sprint(o["kind"], " ", kept(o["metadata"], "name")["name"]) }
	var others []object
	for _, other := range j.Template.others {
		if slices.ContainsFunc(own, func(o object) bool { return identity(o) == identity(other) }) {
			j.Template.LeftOut = append(j.Template.LeftOut, "the "+identity(other))
			continue
		}
		// What was beside the workload moves with it.
		if namespace := kept(other["metadata"], "namespace")["namespace"]; j.Namespace != "" && other["kind"] != "Namespace" &&
			(namespace == nil || namespace == j.Template.metadata["namespace"]) {
			other = merge(other, object{"metadata": object{"namespace": j.Namespace}})
		}
		others = append(others, other)
	}
	return others
}

// metadata is that of all the job's objects.
func (j Job) metadata() object {
	metadata := merge(kept(j.Template.metadata, "labels"), object{"name": j.Name})
	if j.Namespace != "" {
		metadata["namespace"] = j.Namespace
	}
	for name, value := range j.Labels {
		metadata = merge(metadata, object{"labels": object{name: value}})
	}
	return metadata
}

// objects returns the Service and the Job of j's pods.
func (j Job) objects(template object, backoffLimit int) []object {
	spec := merge(j.Template.settings, object{
		"completionMode": "Indexed", "completions": j.pods(), "parallelism": j.pods(),
		"backoffLimit": backoffLimit, "template": template,
	})
	if j.Elastic != nil {
		j.replaceSinglePods(spec)
	}
	return []object{
		{"apiVersion": "v1", "kind": "Service", "metadata": j.metadata(), "spec": object{
			"clusterIP": "None",
			"selector":  object{"batch.kubernetes.io/job-name": j.Name},
			// Ranks need each other in order to become ready.
			"publishNotReadyAddresses": true,
		}},
		{"apiVersion": "batch/v1", "kind": "Job", "metadata": merge(j.Template.metadata, j.metadata()), "spec": spec},
	}
}

func (j Job) pods() int { return j.Ranks / j.PerPod }

func nameAfter(program string) string {
	name := regexp.MustCompile(`^[^a-z]+|[^a-z0-9]+`).ReplaceAllString(strings.ToLower(path.Base(program)), "-")
	if name = strings.Trim(name[:min(len(name), 40)], "-"); name == "" {
		return "job"
	}
	return name
}

func (j Job) check() error {
	switch {
	case j.Ranks < 1 || j.PerPod < 1 || j.Ranks%j.PerPod != 0:
		return fmt.Errorf("%d ranks cannot be dealt out %d to a pod; -n must be a positive multiple of --per-pod", j.Ranks, j.PerPod)
	case j.PerPod > hostfile.MaxSlots:
		return fmt.Errorf("--per-pod is %d, and tutti run starts at most %d ranks on a host", j.PerPod, hostfile.MaxSlots)
	case j.pods() > maxPods:
		return fmt.Errorf("%d pods are over Kubernetes' limit of %d for one job", j.pods(), maxPods)
	case !follows(serviceName, j.Name):
		return fmt.Errorf("--name %q must begin with a letter, and hold only lower-case letters, digits and inner dashes", j.Name)
	case len(j.Name)+1+len(strconv.Itoa(j.pods()-1)) > 63:
		return fmt.Errorf("--name %q is too long: with a dash and a pod's number it must fit 63 characters", j.Name)
	case !follows(namespaceName, j.Namespace):
		return fmt.Errorf("--namespace %q must hold up to 63 lower-case letters, digits and inner dashes", j.Namespace)
	case strings.ContainsAny(j.Image, " \t\r\n"):
		return fmt.Errorf("--image %q has white space in it", j.Image)
	case slices.ContainsFunc(slices.Concat(j.Command, j.Env), func(s string) bool { return !utf8.ValidString(s) }):
		return errors.New("an argument or a variable is not UTF-8, which is all that Kubernetes can hold")
	}
	for _, name := range slices.Sorted(maps.Keys(j.Labels)) {
		if value := j.Labels[name]; !follows(qualifiedName, name) || !follows(labelValue, value) {
			return fmt.Errorf("the label %q is not valid; its name and value each take up to 63 letters, digits "+
				"and inner dots, dashes or underscores", name+"="+value)
		} else if isControllers(name) {
			return fmt.Errorf("the label %s is set by Kubernetes; choose another", name)
		}
	}
	for name, count := range j.Resources {
		if !follows(qualifiedName, name) || !strings.Contains(name, "/") || count < 1 {
			return fmt.Errorf("cannot ask for %d of %q; a device is named as its plugin names it, such as rdma/hca, "+
				"and its count is positive", count, name)
		}
	}
	return nil
}
