package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"
)

// withAliases turns what people type out of habit into tutti's own forms.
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
