package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/kube"
)

type kubeCommand struct {
	Ranks     int               `short:"n" required:"" placeholder:"N" help:"The number of ranks."`
	Image     string            `placeholder:"IMAGE" help:"The image that has the program. A template may name it instead."`
	Name      string            `placeholder:"NAME" help:"The name of all three objects. Default: the program's."`
	Namespace string            `placeholder:"NAME" help:"Their namespace. Default: the template's, or kubectl's."`
	Label     map[string]string `short:"l" mapsep:"," placeholder:"NAME=VALUE" help:"Label the objects and the pods."`
	Env       []string          `short:"x" sep:"none" placeholder:"NAME[=VALUE]" help:"Set a variable in the pods."`
	PerPod    int               `default:"1" placeholder:"K" help:"Run K ranks in each pod, under tutti run, which the image must then have."`
	GPUs      int               `name:"gpus" placeholder:"K" help:"Give each pod K NVIDIA GPUs."`
	RDMA      []string          `name:"rdma" placeholder:"RESOURCE[=K]" help:"Give each pod an RDMA device, such as rdma/hca."`
	Servers   int               `placeholder:"S" help:"Add S pods of parameter servers. The image must then have tutti."`
	Restarts  int               `placeholder:"K" help:"Restart servers that die, up to K times in all. With --elastic, start anew when all members are lost, until each pod has been replaced more than K times."`
	Elastic   *int              `placeholder:"MIN" help:"Replace single pods that fail, and go on while MIN ranks live."`
	Template  *string           `placeholder:"FILE" help:"Start from the pod template or workload in this file. Its first container runs the ranks."`

	Program program `arg:"" passthrough:"partial" help:"The program and its arguments."`
}

func (kubeCommand) Help() string {
	return "Pipe the output to kubectl apply -f -. It holds the job's token, so keep it out of version control.\n\n" +
		"Of a template, it keeps a workload's namespace, labels and annotations, a Job's settings but for its counts and retries, " +
		"and the file's other objects. What it leaves out is named on standard error."
}

func (c *kubeCommand) Run() (err error) {
	job := kube.Job{
		Name: c.Name, Namespace: c.Namespace, Labels: c.Label, Image: c.Image, Ranks: c.Ranks, PerPod: c.PerPod,
		Resources: map[string]int{}, Servers: c.Servers, Restarts: c.Restarts, Elastic: c.Elastic,
	}
	if job.Command, err = c.Program.words(); err != nil {
		return err
	}
	if job.Env, err = launch.Variables(c.Env); err != nil {
		return err
	}
	if c.GPUs != 0 {
		job.Resources["nvidia.com/gpu"] = c.GPUs
	}
	for _, device := range c.RDMA {
		name, count, counted := strings.Cut(device, "=")
		if !counted {
			count = "1"
		}
		if job.Resources[name], err = strconv.Atoi(count); err != nil {
			return fmt.Errorf("--rdma %s: %q is not a count", device, count)
		}
	}
	if c.Template != nil {
		if job.Template, err = kube.ReadTemplate(*c.Template); err != nil {
			return err
		}
	}
	manifest, err := kube.Manifest(job)
	if err != nil {
		return err
	}
	if job.Template != nil && job.Template.LeftOut != nil {
		fmt.Fprintf(os.Stderr, "tutti: left out of %s: %s\n", *c.Template, strings.Join(job.Template.LeftOut, ", "))
	}
	_, err = os.Stdout.Write(manifest)
	return err
}
