package engine

import (
	"fmt"
	"log/slog"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/plan"
)

// settings are the parts of a job.Config that the engine interprets.
type settings struct {
	policy  plan.Policy
	copying copying
	reach   networkSettings
	log     *slog.Logger
}

// prepare checks config before the job is joined, and adds what the other ranks must learn of this one.
func prepare(config *job.Config) (settings, error) {
	s := settings{log: config.Log}
	s.policy.Reproducible = config.Reproducible
	var err error
	if config.Algorithm != "" {
		if s.policy.Force, err = plan.ParseAlgorithm(config.Algorithm); err != nil {
			return s, fmt.Errorf("TUTTI_ALGORITHM: %w", err)
		}
	}
	if s.copying, err = parseCopying(config.Copy); err != nil {
		return s, fmt.Errorf("TUTTI_COPY: %w", err)
	}
	if s.reach, err = prepareNetwork(config); err != nil {
		return s, err
	}
	card := ownCard()
	card.rdma = s.reach.noRDMA == nil
	config.Metadata = card.encode()
	return s, nil
}
