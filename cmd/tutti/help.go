package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// withAliases turns the usual ways to ask for help or the version into tutti's own forms.
func withAliases(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return append([]string{"--help"}, args[1:]...)
	case args[0] == "--version":
		return append([]string{"version"}, args[1:]...)
	}
	return args
}

// aliases gives the options of mpirun and torchrun that mean the same as one of tutti run's.
var aliases = map[string]string{
	"-np": "-n", "--np": "-n", "-host": "--hosts", "--host": "--hosts", "-hosts": "--hosts",
	"-hostfile": "--hostfile", "-machinefile": "--hostfile", "--machinefile": "--hostfile",
	"--nnodes": "--nodes", "--node_rank": "--node-rank", "--max-restarts": "--restarts", "--max_restarts": "--restarts",
}

// remedies says what to do for those that do not.
var remedies = map[string]string{
	"--nproc-per-node": "write -n N, or give each host its ranks, as in --hosts a:8,b:8",
	"--master-addr":    "write --addr HOST:PORT, which only --nodes needs",
	"--master-port":    "write --addr HOST:PORT, which only --nodes needs",
	"--rdzv-endpoint":  "write --addr HOST:PORT, which only --nodes needs",
	"--standalone":     "leave it out",
	"--no-python":      "leave it out",
	"--oversubscribe":  "leave it out",
	"-m":               "write -- python -m MODULE",
}

// parse parses a command line. Where tutti run refuses it, the first option of another launcher is translated or explained.
func parse(args []string) (*kong.Context, error) {
	command, err := newParser().Parse(args)
	for i := 1; err != nil && args[0] == "run" && i < len(args) && args[i] != "--"; i++ {
		name, value, joined := strings.Cut(args[i], "=")
		if remedy, ok := remedies[strings.ReplaceAll(name, "_", "-")]; ok {
			return nil, fmt.Errorf("%s is another launcher's option; %s", name, remedy)
		} else if own, ok := aliases[name]; ok {
			option := []string{own}
			if joined {
				option = append(option, value)
			}
			return parse(slices.Concat(args[:i], option, args[i+1:]))
		}
	}
	return command, err
}

// printHelp is kong's help, except that a program comes last in the usage. Flags after it are the program's own.
func printHelp(options kong.HelpOptions, ctx *kong.Context) error {
	if command := ctx.Selected(); command != nil && len(command.Positional) == 1 && command.Positional[0].Passthrough {
		options.NoAppSummary = true
		usage := strings.TrimSpace(command.FullPath() + " " + command.FlagSummary(true))
		if _, err := fmt.Fprintf(ctx.Stdout, "Usage: %s [flags] -- <program> [<argument> ...]\n", usage); err != nil {
			return err
		}
	}
	return kong.DefaultHelpPrinter(options, ctx)
}

// misuse describes a command line that does not parse, and points to the help of the command that it got to.
func misuse(err error) string {
	command := "tutti"
	if parsed, ok := errors.AsType[*kong.ParseError](err); ok && parsed.Context != nil && parsed.Context.Selected() != nil {
		command = parsed.Context.Selected().FullPath()
	}
	if text, asks := strings.CutSuffix(err.Error(), "?"); asks {
		return fmt.Sprintf("%s? See %s --help", text, command)
	}
	return fmt.Sprintf("%v; see %s --help", err, command)
}
