name: personalized
