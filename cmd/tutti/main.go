// Command tutti starts, measures and inspects distributed training jobs.
package main

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"

	"github.com/alecthomas/kong"
)

// commands lists the subcommands. Each has a file of its own, and a Run method that kong calls.
type commands struct {
	Run    runCommand    `cmd:"" help:"Start the ranks of a job, here or on other hosts."`
	Bench  benchCommand  `cmd:"" help:"Measure an operation, and check its results."`
	Kube   kubeCommand   `cmd:"" help:"Print the Kubernetes objects that run a job."`
	Doctor doctorCommand `cmd:"" help:"Say what this host offers, and how to get what it lacks."`
	Status statusCommand `cmd:"" help:"Show what each rank of a running job is doing, and who holds it up."`

	Plan planCommand `cmd:"" help:"Show which algorithm a collective would use, and what the others would take."`
	KV   kvCommand   `cmd:"" name:"kv" help:"Run a parameter server, or convert its checkpoints."`
	GPU  gpuCommand  `cmd:"" name:"gpu" help:"Lend this host's GPUs to others, or see who uses a server's."`

	Version    versionCommand    `cmd:"" help:"Print the version."`
	Completion completionCommand `cmd:"" help:"Print the script that makes a shell complete these commands."`
	Complete   completeCommand   `cmd:"" hidden:""`
	Agent      agentCommand      `cmd:"" hidden:""`
}

// exitCode is an error that has been reported already, and only sets the exit status.
type exitCode int

func (e exitCode) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// verbatim takes a flag's text as it is. kong's own decoding passes it through JSON, which mangles what is not UTF-8.
func verbatim(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("string")
	if err == nil {
		target.SetString(fmt.Sprint(token.Value))
	}
	return err
}

func main() { os.Exit(execute()) }

func newParser() *kong.Kong {
	return kong.Must(new(commands), kong.Name("tutti"),
		kong.Description("The communication layer for distributed training."),
		kong.KindMapper(reflect.String, kong.MapperFunc(verbatim)),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}), kong.Help(printHelp))
}

func execute() int {
	command, err := parse(withAliases(os.Args[1:]))
	if err != nil {
		fmt.Fprintln(os.Stderr, "tutti:", misuse(err))
		return 2
	}
	var code exitCode
	switch err := command.Run(); {
	case err == nil:
		return 0
	case errors.As(err, &code):
		return int(code)
	default:
		fmt.Fprintln(os.Stderr, "tutti:", strings.TrimPrefix(err.Error(), "tutti: "))
		return 1
	}
}
